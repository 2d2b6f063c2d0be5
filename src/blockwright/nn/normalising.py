"""Weight normalisation: learning each output's length apart from its direction."""

from typing import TypeVar

import torch
from torch import nn

from blockwright.nn.layer import SparseLayer, require_sparse

Layer = TypeVar("Layer", bound=SparseLayer)


def weight_norm(layer: Layer) -> Layer:
    """Add the parameter `gain`, the length of each output's weights. In place.

    `values` then gives only their direction. The layer's output does not change.
    """
    require_sparse(layer, "layer")
    if layer.gain is not None:
        raise ValueError("layer already has weight normalisation")
    layer.gain = nn.Parameter(layer._output_norms(), layer.values.requires_grad)
    return layer


def remove_weight_norm(layer: Layer) -> Layer:
    """Fold `gain` into `values`, which makes the forward pass cheaper. In place."""
    require_sparse(layer, "layer")
    if layer.gain is None:
        raise ValueError("layer has no weight normalisation to remove")
    with torch.no_grad():
        layer.values.copy_(layer._effective_values())
    layer.gain = None
    return layer
