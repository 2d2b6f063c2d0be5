"""The kernels' element types as NumPy knows them."""

import functools
from typing import Any

import numpy as np

from blockwright.core.dtypes import numpy_type, parse_dtype_name
from blockwright.jit.scalars import Scalar, bf16, f16, f32, f64, q8, u8
from blockwright.weights.base import WeightFormat

NAMES = {f32: "float32", f64: "float64", f16: "float16", bf16: "bfloat16", q8: "int8", u8: "uint8"}
SCALARS = {NAMES[scalar]: scalar for scalar in (f32, f64, f16, bf16)}
"""The types that activations may have."""
_BY_DTYPE = {name: scalar for scalar, name in NAMES.items()}


def dtype_of(scalar: Scalar) -> np.dtype[Any]:
    return numpy_type(NAMES[scalar])


@functools.lru_cache(maxsize=64)
def name_of(dtype: np.dtype[Any]) -> str:
    """A dtype with the other byte order gets a name that no kernel takes."""
    return dtype.name if dtype.isnative else str(dtype)


def scalar_of(weight_format: WeightFormat) -> Scalar:
    """The type as which kernels load the format's values."""
    return _BY_DTYPE[weight_format.dtype]


def narrow_scalar_of(weight_format: WeightFormat) -> Scalar | None:
    """The `storage` of a sparse kernel with float32 activations: None if it is the same."""
    return None if (scalar := scalar_of(weight_format)) is f32 else scalar


def parse_dtype(dtype: object) -> Scalar:
    """The type of activations that a name, or a NumPy or torch dtype, stands for."""
    return SCALARS[parse_dtype_name(dtype, SCALARS, "the dtype")]


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """An array that starts on a cache line, so that no vector straddles two."""
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)
