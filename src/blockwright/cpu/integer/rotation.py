"""Hadamard's transform of each run of 32 or 64 inputs, which spreads an outlier over its run.

It only adds and subtracts, and doing it twice multiplies by the run's length. So a layer whose
weights were transformed, and divided by that length, gives the same products as before.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from blockwright.jit.scalars import f32
from blockwright.jit.values import Value

SIZES = 64, 32


def size_for(inputs: int) -> int:
    """0 stands for no rotation."""
    return next((size for size in SIZES if inputs % size == 0), 0)


def _mix(given: Iterable[Any]) -> list[Any]:
    parts, gap = list(given), 1
    while gap < len(parts):
        parts = [
            parts[i ^ gap] - parts[i] if i & gap else parts[i] + parts[i ^ gap]
            for i in range(len(parts))
        ]
        gap *= 2
    return parts


def rotate(vectors: Sequence[Value]) -> list[Value]:
    """Of one run."""
    k, lanes, gap = vectors[0].k, vectors[0].lanes, 1
    while gap < lanes:
        signs = k.vector([-1 if lane & gap else 1 for lane in range(lanes)], f32)
        vectors = [x * signs + x.shuffle([lane ^ gap for lane in range(lanes)]) for x in vectors]
        gap *= 2
    return _mix(vectors)


def reference(x: np.ndarray, size: int) -> np.ndarray:
    """Along the last axis, with the kernel's roundings."""
    if not size:
        return x
    with np.errstate(all="ignore"):
        return np.stack(_mix(x.reshape(-1, size).T), 1).reshape(x.shape)


def matrix(size: int) -> np.ndarray:
    """It is symmetric."""
    return reference(np.eye(size, dtype=np.float32), size)


def multiply(x: np.ndarray, size: int) -> np.ndarray:
    """As `reference`, but quicker, and with other roundings."""
    return (x.reshape(-1, size) @ matrix(size)).reshape(x.shape) if size else x
