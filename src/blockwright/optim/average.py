"""An exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from blockwright.core.arguments import as_share
from blockwright.interop import shards
from blockwright.nn.hooks import tracking
from blockwright.ops.on_cpu import real_type
from blockwright.optim.base import BlockOptimizer, Closure, Group, PerBlock, loss_of


class MovingAverage(BlockOptimizer):
    """It starts from the weights as they are. Call its `step` after that of the real optimiser.

    As an optimiser, it can be saved, and passed to `set_layout` and the pruners.
    """

    def __init__(self, params: ParamsT, decay: float = 0.999) -> None:
        super().__init__(params, {"decay": decay})

    def add_param_group(self, param_group: Group) -> None:
        as_share((self.defaults | param_group)["decay"], "decay")
        super().add_param_group(param_group)
        layers = tracking.layers_by_values()
        for own in self.param_groups[-1]["params"]:
            self.state[own]["average"] = own.detach().to(real_type(own.dtype), copy=True)
            if own in layers:
                tracking.stamp(self.state[own], layers[own].layout)

    @torch.no_grad()
    def step(self, closure: Closure = None, *, gates: PerBlock = None) -> Any:
        """A block whose gate is zero keeps its average."""
        loss, by_values = loss_of(closure), self._by_parameter(gates, "gates")
        for group, own in self._parameters():
            average = shards.local(self.state[own]["average"])
            latest = shards.local(own).to(average.dtype)
            if own in by_values:
                latest = torch.where(by_values[own] == 0, average, latest)
            average.lerp_(latest, 1 - group["decay"])
        return loss

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The weights are their averages within this block, as for evaluating or saving."""
        tracking.check_states(self)
        before = [(own, own.detach().clone()) for _, own in self._parameters()]
        try:
            for own, _ in before:
                own.detach().copy_(self.state[own]["average"])
            yield
        finally:
            for own, copy in before:
                own.detach().copy_(copy)
