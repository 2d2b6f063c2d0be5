"""The activations in float64, from their definitions, and how near a result must be."""

import ml_dtypes
import numpy as np
from scipy.special import expit, ndtr

ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "gelu": lambda z: z * ndtr(z),
    "gelu_tanh": lambda z: z * expit(2 * np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)),
    "fast_gelu": lambda z: z * expit(1.702 * z),
    "silu": lambda z: z * expit(z),
}


def assert_close(result, expected, magnitude):
    """Allow the rounding of the result, and of sums whose terms add up to `magnitude`."""
    assert result.shape == expected.shape
    stored = ml_dtypes.finfo(result.dtype)
    summed = np.finfo(np.float64 if result.dtype == np.float64 else np.float32).eps
    allowed = float(stored.eps) * np.abs(expected) + 8 * summed * magnitude
    assert (
        np.abs(result.astype(np.float64) - expected) <= allowed + float(stored.smallest_subnormal)
    ).all()
