"""The activations in float64, from their definitions."""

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
