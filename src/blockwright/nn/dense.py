"""The dense layers that a sparse one can replace."""

import sys
from typing import Any

from torch import Tensor, nn


def dense_weight(module: object) -> Tensor | None:
    """The [out, in] weight of an `nn.Linear` or a transformers `Conv1D`, as a view; else None."""
    if isinstance(module, nn.Linear):
        return module.weight
    # No Conv1D can exist before its module has been imported.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    if conv1d is not None and isinstance(module, conv1d):
        weight: Tensor = module.weight
        return weight.T
    return None


def dense_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """An `nn.Linear` whose parameters use these tensors' memory, and are frozen if they are."""
    linear = nn.Linear(1, 1, bias=False, device="meta")
    linear.out_features, linear.in_features = weight.shape
    linear.weight = nn.Parameter(weight.detach(), weight.requires_grad)
    if bias is not None:
        linear.bias = nn.Parameter(bias.detach(), bias.requires_grad)
    return linear


def copy_parameter(source: Any) -> Any:
    """A new parameter with the same numbers, which is frozen if `source` is. None stays None."""
    return None if source is None else nn.Parameter(source.detach().clone(), source.requires_grad)
