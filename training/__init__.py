"""What surrounds a training loop: start-up, the clock, checkpoints, health checks and the stored run."""
