"""What surrounds a training loop: start-up, the clock, checkpoints, checks and the stored run."""
