"""Checks on the arguments that patterns share."""

import math
import numbers

import numpy as np

from blockwright.layout.geometry import MAX_BLOCKS, as_int


def as_share(value: float, name: str) -> float:
    """Check that `value` is a number from 0 to 1."""
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(f"{name} must be a number from 0 to 1, got {value!r}")
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value!r}")
    return float(value)


def as_number(value: float, name: str, least: float = 0, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not least <= value < below:
        raise ValueError(f"{name} must be in [{least:g}, {below:g}), got {value!r}")
    return float(value)


def generator(seed: int | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else as_int(seed, "seed", 0))


def check_block_count(count: int) -> None:
    """Refuse a pattern that no layout can hold, before its memory is asked for."""
    if count > MAX_BLOCKS:
        raise ValueError(
            f"this pattern needs {count:,} blocks or more, and the limit is {MAX_BLOCKS:,}; "
            "use larger blocks or fewer of them"
        )
