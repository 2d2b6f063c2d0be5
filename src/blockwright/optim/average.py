"""An exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from blockwright.core.arguments import as_share
from blockwright.interop import shards
from blockwright.nn.hooks import tracking
from blockwright.ops.on_cpu import accumulator_dtype
from blockwright.optim.base import BlockOptimizer, Closure, ParamGroup, PerBlock, run_closure


class MovingAverage(BlockOptimizer):
    """An exponential moving average of the weights, which follows changes of layout.

    It starts from the weights as they are, and is kept in float32 or wider. Call its `step` after
    that of the real optimiser. Since it is an optimiser itself, it has a `state_dict`, and can be
    passed to `bw.set_layout` and to the pruners.

    Args:
        params: Parameters or parameter groups, as for any PyTorch optimiser. They may be dense.
        decay: The share of the old average that each step keeps, from 0 to 1.

    Raises:
        TypeError: `decay` is not a number.
        ValueError: `decay` is out of range.
    """

    def __init__(self, params: ParamsT, decay: float = 0.999) -> None:
        super().__init__(params, {"decay": decay})

    def add_param_group(self, param_group: ParamGroup) -> None:
        as_share((self.defaults | param_group)["decay"], "decay")
        super().add_param_group(param_group)
        layers = tracking.layers_by_values()
        for parameter in self.param_groups[-1]["params"]:
            self.state[parameter]["average"] = parameter.detach().to(
                accumulator_dtype(parameter.dtype), copy=True
            )
            if parameter in layers:
                tracking.stamp(self.state[parameter], layers[parameter].layout)

    @torch.no_grad()
    def step(self, closure: Closure = None, *, gates: PerBlock = None) -> Any:
        """Move each average towards its parameter's present value.

        Args:
            closure: A function that evaluates the model again and returns the loss.
            gates: A mapping from sparse layers, or their `values`, to one number for each block. A
                block whose gate is zero keeps its average.

        Returns:
            The result of `closure`, or None.

        Raises:
            TypeError: `gates` is not a mapping.
            ValueError: A key is not a sparse layer of this optimiser, or a tensor does not have one
                number for each block.
            RuntimeError: A layer's layout was changed without passing this optimiser along.
        """
        loss, by_values = run_closure(closure), self._by_parameter(gates, "gates")
        for group, parameter in self._parameters():
            average = shards.local(self.state[parameter]["average"])
            latest = shards.local(parameter).to(average.dtype)
            if parameter in by_values:
                latest = torch.where(by_values[parameter] == 0, average, latest)
            average.lerp_(latest, 1 - group["decay"])
        return loss

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Set the weights to their averages within a `with` block, for evaluating or saving.

        Yields:
            None. The weights are restored when the block ends.

        Raises:
            RuntimeError: A layer's layout was changed without passing this optimiser along.
        """
        tracking.check_states(self)
        before = [(parameter, parameter.detach().clone()) for _, parameter in self._parameters()]
        try:
            for parameter, _ in before:
                parameter.detach().copy_(self.state[parameter]["average"])
            yield
        finally:
            for parameter, copy in before:
                parameter.detach().copy_(copy)
