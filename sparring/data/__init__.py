"""Where problems come from: files, the hub, and the lab's puzzles."""
