"""Only forwards the module paths of the first release to where their code is now."""

from machinery.compat import forward_modules

forward_modules(
    "extras",
    algebra=["tasks.algebra", "tasks.algebra_worker"],
    columns=["tasks.columns"],
    confine=["tasks.confine"],
    cpu=["engine.cpu"],
    families=["engine.families", "training.families"],
    flash=["engine.flash"],
    fuse=["engine.fuse"],
    graphs=["engine.graphs"],
    hub=["tasks.hub"],
    mcts=["gameplay.mcts"],
    sandbox=["tasks.sandbox"],
    tables=["tasks.tables"],
)
