"""The sparse layer done densely, by PyTorch, in float64."""

import torch
import torch.nn.functional as F

ACTIVATIONS = {
    None: lambda z: z,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "fast_gelu": lambda z: z / (1 + torch.exp(-1.702 * z)),
    "silu": F.silu,
}


def dense_linear(x, values, layout, bias=None, *, activation=None, gate=None):
    values = values.double() if gate is None else values.double() * gate.double()[:, None, None]
    z = F.linear(x.double(), layout.unpack(values), None if bias is None else bias.double())
    return ACTIVATIONS[activation](z)


def with_gradients(result, leaves):
    """`result`, then the gradients of a fixed weighted sum of it."""
    weights = (
        torch.arange(result.numel()).remainder(7).sub(3).reshape(result.shape).to(result.dtype)
    )
    return result, *torch.autograd.grad(result, leaves, weights)
