"""The commands that work on a trained model."""

from machinery.compat import forward_modules

forward_modules(
    "evaluation",
    cascade=["training.evals.cascade"],
    habits=["training.evals.blind"],
    intervals=["training.evals.intervals"],
    poker=["training.evals.poker"],
)
