"""Hypothesis strategies and plain references shared by the tests of layouts."""

import tracemalloc

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

import blockwright as bw

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)

shapes = st.tuples(st.integers(0, 40), st.integers(0, 40))
blocks = st.sampled_from([(1, 1), (2, 2), (4, 1), (1, 3), (3, 5), (16, 1), (12, 12), (128, 128)])
seeds = st.integers(0, 2**32)


@st.composite
def layouts(draw, shapes=shapes):
    shape, block = draw(shapes), draw(blocks)
    grid = -(-shape[0] // block[0]), -(-shape[1] // block[1])
    density = draw(st.sampled_from([0.5, 0.1, 0.0, 1.0]))
    return bw.Layout(np.random.default_rng(draw(seeds)).random(grid) < density, block, shape)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def element_mask(layout):
    """One bool per element of the matrix."""
    mask = layout.to_mask().repeat(layout.block[0], axis=0).repeat(layout.block[1], axis=1)
    return mask[: layout.shape[0], : layout.shape[1]]


def reference_pack(layout, dense, padding=0.0):
    height, width = layout.block
    values = np.full((layout.nnz, height, width), padding)
    for block, (row, col) in zip(values, np.argwhere(layout.to_mask()), strict=True):
        part = dense[row * height : (row + 1) * height, col * width : (col + 1) * width]
        block[: part.shape[0], : part.shape[1]] = part
    return values


def peak_bytes(run):
    """The result of `run()`, and the most memory that Python and NumPy held for it at once."""
    tracemalloc.start()
    try:
        return run(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
