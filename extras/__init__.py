"""Used only when a flag or the hardware calls for it."""
