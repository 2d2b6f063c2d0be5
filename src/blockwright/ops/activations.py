"""The activations that a product can fuse, and their unfused forms."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

UNFUSED: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "fast_gelu": lambda z: z * torch.sigmoid(1.702 * z),
    "silu": F.silu,
}


def check_activation(activation: object) -> None:
    if activation is not None and not (isinstance(activation, str) and activation in UNFUSED):
        raise ValueError(
            f"activation must be None or one of {', '.join(map(repr, UNFUSED))}, got {activation!r}"
        )
