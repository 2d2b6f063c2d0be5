"""NumPy's element types by name, bfloat16 among them."""

import functools
from typing import Any

import numpy as np


@functools.cache
def numpy_type(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    # Only now, since importing it can take longer than all the rest of starting a program.
    import ml_dtypes

    wanted: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return wanted
