"""The fast engine. It gives what sampler.py gives, and the lesson never imports it."""
