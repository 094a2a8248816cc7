"""Benchmarks against transformers and TRL, and the GPU check."""
