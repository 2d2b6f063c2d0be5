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
ParamGroup = dict[str, Any]


class BlockOptimizer(Optimizer):
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load saved state, keeping its dtype, so that a resumed run continues to the same bits.

        PyTorch's optimisers would round the state to the dtype of its parameter.

        Args:
            state_dict: A result of `state_dict`.

        Raises:
            ValueError: The state has other parameter groups than this optimiser.
        """
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*casts non-step state", FutureWarning)
            super().load_state_dict(state_dict)
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        for key, (_, parameter) in zip(keys, self._parameters(), strict=True):
            for name, saved in state_dict["state"].get(key, {}).items():
                if isinstance(saved, Tensor):
                    self.state[parameter][name] = saved.detach().to(parameter.device, copy=True)

    def _parameters(self) -> Iterator[tuple[ParamGroup, Tensor]]:
        return ((group, p) for group in self.param_groups for p in group["params"])

    def _with_gradients(self) -> list[tuple[ParamGroup, Tensor, Tensor]]:
        """Each parameter that has a gradient. All are checked before any is changed."""
        triples = [(group, p, p.grad) for group, p in self._parameters() if p.grad is not None]
        for _, parameter, grad in triples:
            if grad.layout != torch.strided or parameter.dtype not in SCALARS:
                raise TypeError(
                    f"{type(self).__name__} needs dense, real gradients, "
                    f"got a {grad.layout} one for a parameter of {parameter.dtype}"
                )
        return triples

    def _by_parameter(self, per_block: PerBlock, name: str) -> dict[Tensor, Tensor]:
        """The tensors by parameter, each as [this rank's blocks, 1, 1]."""
        if per_block is None:
            return {}
        if not isinstance(per_block, Mapping):
            raise TypeError(f"{name} must map layers to tensors, got {type(per_block).__name__}")
        held, by_values = {p for _, p in self._parameters()}, {}
        for key, numbers in per_block.items():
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
            by_values[values] = shards.local_rows(numbers.detach(), values)[:, None, None]
        return by_values


def run_closure(closure: Closure) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()
