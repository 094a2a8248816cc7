"""How a policy is measured, during a run and by the evaluation commands."""
