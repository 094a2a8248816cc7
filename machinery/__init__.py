"""What any long job needs: errors, files, devices, ranks and chat templates. It knows no method."""

from machinery.compat import forward_modules

forward_modules(
    "machinery",
    checkpoint=["training.checkpoint"],
    command_line=["training.command_line"],
    folder=["training.folder", "machinery.files"],
    memory=["training.memory"],
    run=["training.run"],
    start=["training.start"],
    weights=["training.weights"],
)
