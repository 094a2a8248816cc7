"""What a trainer's evaluations compute, and their intervals."""
