"""The kernels' element types as NumPy knows them."""

from typing import Any

import ml_dtypes
import numpy as np

from blockwright.jit.scalars import Scalar, bf16, f16, f32, f64, q8

DTYPES: dict[Scalar, np.dtype[Any]] = {
    f32: np.dtype(np.float32),
    f64: np.dtype(np.float64),
    f16: np.dtype(np.float16),
    bf16: np.dtype(ml_dtypes.bfloat16),
    q8: np.dtype(np.int8),
}
SCALARS = {dtype: scalar for scalar, dtype in DTYPES.items() if scalar is not q8}
"""The types that activations may have."""


def named(name: object, among: tuple[Scalar, ...], what: str) -> Scalar:
    """The type with a name such as "float16", or that a NumPy or torch dtype stands for."""
    text = str(getattr(name, "__name__", name)).removeprefix("torch.")
    for scalar in among:
        if text == DTYPES[scalar].name:
            return scalar
    names = ", ".join(DTYPES[scalar].name for scalar in among)
    raise ValueError(f"{what} must be one of {names}, got {name!r}")


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """An array that starts on a cache line, so that no vector straddles two."""
    size = int(np.prod(shape)) * dtype.itemsize
    room = np.empty(size + 64, np.uint8)
    start = -room.ctypes.data % 64
    return room[start : start + size].view(dtype).reshape(shape)
