"""The activations, and the tanh that Triton's portable language lacks."""

import triton
import triton.language as tl


@triton.jit
def _times_sigmoid(z, argument):
    decay = tl.exp(-tl.abs(argument))
    return z * tl.where(argument < 0, decay, 1.0) / (decay + 1)


@triton.jit
def tanh(x):
    # Near zero, 1 - e^-2x has lost its digits, so a series stands in.
    square, decay = x * x, tl.exp(-2 * tl.abs(x))
    series = x * (
        1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    )
    return tl.where(square < 0.0625, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))


@triton.jit
def apply_activation(z, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        z = tl.where(z < 0, 0.0, z)
    elif ACTIVATION == "gelu":
        z = z * (1 + tl.erf(z * 0.7071067811865476)) * 0.5
    elif ACTIVATION == "gelu_tanh":
        z = _times_sigmoid(z, 1.5957691216057308 * z * (1 + 0.044715 * z * z))
    elif ACTIVATION == "fast_gelu":
        z = _times_sigmoid(z, 1.702 * z)
    elif ACTIVATION == "silu":
        z = _times_sigmoid(z, z)
    return z
