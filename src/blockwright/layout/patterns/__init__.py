"""Named sparsity patterns. Each takes a matrix shape and a block, and returns a `Layout`.

The patterns that are graphs have one node for each block along the grid's shorter side. The
longer side is shared among the nodes, in runs as equal as they can be (`nodes.py`).

Start with `sampled.py` for the random patterns, or `regular.py`; `graphs.py` has the small worlds.
"""

from blockwright.layout.patterns.graphs import barabasi_albert, watts_strogatz, watts_strogatz_grid
from blockwright.layout.patterns.reach import mixing
from blockwright.layout.patterns.regular import banded, block_diagonal, butterfly, dense
from blockwright.layout.patterns.sampled import balanced_random, random

__all__ = [
    "balanced_random",
    "banded",
    "barabasi_albert",
    "block_diagonal",
    "butterfly",
    "dense",
    "mixing",
    "random",
    "watts_strogatz",
    "watts_strogatz_grid",
]
