"""The kernels' element types as NumPy knows them."""

import functools
from typing import Any

import numpy as np

from blockwright.core.dtypes import numpy_type
from blockwright.jit.scalars import Scalar, bf16, f16, f32, f64, q8

NAMES = {f32: "float32", f64: "float64", f16: "float16", bf16: "bfloat16", q8: "int8"}
SCALARS = {name: scalar for scalar, name in NAMES.items() if scalar is not q8}
"""The types that activations may have."""


def dtype_of(scalar: Scalar) -> np.dtype[Any]:
    return numpy_type(NAMES[scalar])


@functools.lru_cache(maxsize=64)
def name_of(dtype: np.dtype[Any]) -> str:
    """One with the other byte order gets a name that no kernel takes."""
    return dtype.name if dtype.isnative else str(dtype)


def parse_scalar(name: object, among: tuple[Scalar, ...], what: str) -> Scalar:
    """The type with a name such as "float16", or that a NumPy or torch dtype stands for."""
    text = str(getattr(name, "__name__", name)).removeprefix("torch.")
    for scalar in among:
        if text == NAMES[scalar]:
            return scalar
    names = ", ".join(NAMES[scalar] for scalar in among)
    raise ValueError(f"{what} must be one of {names}, got {name!r}")


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """An array that starts on a cache line, so that no vector straddles two."""
    size = int(np.prod(shape)) * dtype.itemsize
    room = np.empty(size + 64, np.uint8)
    start = -room.ctypes.data % 64
    return room[start : start + size].view(dtype).reshape(shape)
