"""What problems need and a student may skip: file readers, the hub, algebra and the sandbox."""
