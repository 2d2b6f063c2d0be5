"""Choosing benchmarks, and running each in a process of its own."""
