"""Checks on the numbers that users pass. Each returns the number as a plain Python one."""

import math
import numbers

import numpy as np


def as_int(value: int, name: str, low: int, high: int | None = None, why: str = "") -> int:
    """Check that `value` is an int from `low` to `high`. `why` explains the range."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if value < low or (high is not None and value > high):
        needed = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {needed}, got {value}" + (f": {why}" if why else ""))
    return int(value)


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
