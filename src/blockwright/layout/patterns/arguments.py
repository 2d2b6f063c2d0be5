"""Checks on the arguments that patterns share."""

import numpy as np

from blockwright.core.arguments import as_int
from blockwright.layout.geometry import MAX_BLOCKS


def make_generator(seed: int | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else as_int(seed, "seed", 0))


def check_block_count(count: int) -> None:
    """Refuse a pattern that no layout can hold, before its memory is asked for."""
    if count > MAX_BLOCKS:
        raise ValueError(
            f"this pattern needs {count:,} blocks or more, and the limit is {MAX_BLOCKS:,}; "
            "use larger blocks or fewer of them"
        )
