"""Nested batches, which `nn.TransformerEncoder` makes for all layers if its first is dense."""

from collections.abc import Callable

import torch
from torch import Tensor


def map_rows(function: Callable[[Tensor], Tensor], nested: Tensor) -> Tensor:
    """Apply a function of the last dimension to all of a nested batch in one call."""
    if nested.layout != torch.strided:
        raise TypeError(
            f"a nested input must have layout torch.strided, got {nested.layout}; "
            "pass its values() instead"
        )
    sequences = nested.unbind()
    rows = function(torch.cat(sequences))
    return torch.nested.as_nested_tensor(list(rows.split(list(map(len, sequences)))))
