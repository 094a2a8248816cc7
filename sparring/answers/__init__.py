"""Reading and checking answers: their formats, notation, algebra, and the sandbox for programs."""
