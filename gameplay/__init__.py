"""What games need and a student may skip: prompts in full words, and tree search."""
