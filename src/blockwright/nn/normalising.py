"""Weight normalisation: learning each output's length apart from its direction."""

from typing import TypeVar

import torch
from torch import nn

from blockwright.nn.layer import SparseLayer, require_sparse

Layer = TypeVar("Layer", bound=SparseLayer)


def weight_norm(layer: Layer) -> Layer:
    """Have a sparse layer learn the length of each output's weights apart from their direction.

    It adds the parameter `gain`, `[out]`, in place. An output's weights `v` then count as
    `gain * v / sqrt(max(sum(v**2), 1e-12))`, which costs a few passes over `values` on each call.
    `gain` starts as the present lengths, so the layer's output does not change.

    Args:
        layer: A `bw.nn.Linear` or a sparse convolution.

    Returns:
        `layer`.

    Raises:
        TypeError: `layer` is not a sparse layer.
        ValueError: It has weight normalisation already.
    """
    require_sparse(layer, "layer")
    if layer.gain is not None:
        raise ValueError("layer already has weight normalisation")
    layer.gain = nn.Parameter(layer._output_norms(), layer.values.requires_grad)
    return layer


def remove_weight_norm(layer: Layer) -> Layer:
    """Fold `gain` into `values`, in place. The output is the same, and calls are cheaper.

    Args:
        layer: A sparse layer that `weight_norm` was applied to.

    Returns:
        `layer`.

    Raises:
        TypeError: `layer` is not a sparse layer.
        ValueError: It has no weight normalisation.
    """
    require_sparse(layer, "layer")
    if layer.gain is None:
        raise ValueError("layer has no weight normalisation to remove")
    with torch.no_grad():
        layer.values.copy_(layer._effective_values())
    layer.gain = None
    return layer
