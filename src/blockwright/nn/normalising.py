"""Weight normalisation: learning each output's length apart from its direction."""

import torch
from torch import nn

from blockwright.nn.linear import Linear, require_linear


def weight_norm(layer: Linear) -> Linear:
    """Add the parameter `gain`, the length of each output's weights. In place.

    `values` then gives only their direction. The layer's output does not change.
    """
    require_linear(layer, "layer")
    if layer.gain is not None:
        raise ValueError("layer already has weight normalisation")
    layer.gain = nn.Parameter(layer._output_norms(), layer.values.requires_grad)
    return layer


def remove_weight_norm(layer: Linear) -> Linear:
    """Fold `gain` into `values`, which makes the forward pass cheaper. In place."""
    require_linear(layer, "layer")
    if layer.gain is None:
        raise ValueError("layer has no weight normalisation to remove")
    with torch.no_grad():
        layer.values.copy_(layer._effective_values())
    layer.gain = None
    return layer
