"""A run: its command line, start-up, clock, checkpoints, logs, health and plug-ins."""
