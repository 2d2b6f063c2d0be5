"""Checks on the arguments that named masks share."""

from typing import Any

import numpy as np

from blockwright.core.arguments import as_int
from blockwright.layout.arrays import to_numpy
from blockwright.layout.geometry import Ints, as_indices
from blockwright.layout.mask_builder import MaskBuilder
from blockwright.layout.mask_table import MAX_LENGTH, as_length


def square_builder(length: int, block: int, *, batch: int = 1, heads: int = 1) -> MaskBuilder:
    return MaskBuilder((batch, heads, as_length(length), length), as_int(block, "block", 1))


def as_reach(value: int, name: str, least: int) -> int:
    """A distance. All that are longer than any mask mean the same."""
    return min(as_int(value, name, least), 2 * MAX_LENGTH)


def as_numbers(values: Any, name: str, most: int) -> Ints:
    """One whole number, or a list of them, from 0 to `most`."""
    return as_indices(np.atleast_1d(to_numpy(values, name)), name, most + 1).astype(np.int64)
