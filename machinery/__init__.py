"""What any long job needs, and no method depends on: files, devices, start-up, checkpoints and errors."""
