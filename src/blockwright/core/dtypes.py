"""NumPy's element types by name, bfloat16 among them."""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np


@functools.cache
def numpy_type(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    # Imported lazily, since that can take longer than all the rest of starting a program.
    import ml_dtypes

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def parse_dtype_name(given: object, allowed: Collection[str], argument: str) -> str:
    """The name in `allowed` that a string, or a NumPy or torch dtype, stands for."""
    name = str(getattr(given, "__name__", given)).removeprefix("torch.")
    if name not in allowed:
        raise ValueError(f"{argument} must be one of {', '.join(allowed)}, got {given!r}")
    return name


def cast_without_overflow(array: np.ndarray, dtype: str, what: str) -> np.ndarray:
    """A row-major copy. It raises ValueError if a finite number would become infinite."""
    with np.errstate(over="ignore"):
        narrow = array.astype(numpy_type(dtype), order="C")
    if (np.isinf(narrow) & np.isfinite(array)).any():
        largest = np.abs(array[np.isfinite(array)]).max()
        raise ValueError(f"a {what} of {largest:g} is too large for {dtype}")
    return narrow
