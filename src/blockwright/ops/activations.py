"""The activations that a product can fuse: their unfused forms and their derivatives."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from blockwright.cpu.common.checks import check_activation

__all__ = ["UNFUSED", "check_activation", "gradient"]

_FAST_GELU_SLOPE = 1.702

UNFUSED: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "fast_gelu": lambda z: z * torch.sigmoid(_FAST_GELU_SLOPE * z),
    "silu": F.silu,
}


def gradient(activation: str, dy: Tensor, z: Tensor) -> Tensor:
    """`dy` carried back through the activation of `z`. For relu, its result will do as `z`."""
    result: Tensor
    if activation == "relu":
        result = torch.ops.aten.threshold_backward(dy, z, 0)
    elif activation in ("gelu", "gelu_tanh"):
        approximation = "none" if activation == "gelu" else "tanh"
        result = torch.ops.aten.gelu_backward(dy, z, approximate=approximation)
    else:
        argument = z * _FAST_GELU_SLOPE if activation == "fast_gelu" else z
        sigmoid = torch.sigmoid(argument)
        result = dy * sigmoid * (1 + argument * (1 - sigmoid))
    return result
