"""Benchmarks of the machine itself."""
