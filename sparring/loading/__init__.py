"""From a model's files to a policy: weights, other families, the memory plan, the lab's models."""
