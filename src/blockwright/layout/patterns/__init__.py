"""Named sparsity patterns. Each takes a matrix shape and a block, and returns a `Layout`."""

from blockwright.layout.patterns.sampled import balanced_random, random

__all__ = ["balanced_random", "random"]
