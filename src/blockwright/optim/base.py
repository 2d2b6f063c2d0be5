"""What our optimisers share."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from blockwright.interop import shards
from blockwright.nn.layer import SparseLayer
from blockwright.ops.checks import SCALARS

PerBlock = Mapping[Any, Tensor] | None
"""For some sparse layers, or their `values`, a number for each block."""
Closure = Callable[[], Any] | None
Group = dict[str, Any]


class BlockOptimizer(Optimizer):
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """State keeps its dtype. PyTorch would round it to the parameter's."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*casts non-step state", FutureWarning)
            super().load_state_dict(state_dict)
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        for key, (_, parameter) in zip(keys, self._parameters(), strict=True):
            for name, own in state_dict["state"].get(key, {}).items():
                if isinstance(own, Tensor):
                    self.state[parameter][name] = own.detach().to(parameter.device, copy=True)

    def _parameters(self) -> Iterator[tuple[Group, Tensor]]:
        return ((group, own) for group in self.param_groups for own in group["params"])

    def _with_gradients(self) -> list[tuple[Group, Tensor, Tensor]]:
        """All are checked before any is changed."""
        found = [
            (group, own, own.grad) for group, own in self._parameters() if own.grad is not None
        ]
        for _, parameter, grad in found:
            if grad.layout != torch.strided or parameter.dtype not in SCALARS:
                raise TypeError(
                    f"{type(self).__name__} needs dense, real gradients, "
                    f"got a {grad.layout} one for a parameter of {parameter.dtype}"
                )
        return found

    def _by_parameter(self, given: PerBlock, name: str) -> dict[Tensor, Tensor]:
        """Each as [this rank's blocks, 1, 1]."""
        if given is None:
            return {}
        if not isinstance(given, Mapping):
            raise TypeError(f"{name} must map layers to tensors, got {type(given).__name__}")
        held, found = {own for _, own in self._parameters()}, {}
        for key, numbers in given.items():
            values = key.values if isinstance(key, SparseLayer) else key
            if values not in held or values.dim() != 3:
                raise ValueError(
                    f"each key of {name} must be a sparse layer that this optimiser has"
                )
            numbers = torch.as_tensor(numbers, device=values.device)
            if numbers.shape != values.shape[:1]:
                raise ValueError(
                    f"{name} has shape {tuple(numbers.shape)} for a layer of {len(values)} blocks"
                )
            found[values] = shards.local_rows(numbers.detach(), values)[:, None, None]
        return found


def loss_of(closure: Closure) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()
