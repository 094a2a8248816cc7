"""What makes the model fast, and other model families.

The lesson never depends on how these work.
"""
