"""Adafactor (Shazeer and Stern 2018), factored over a sparse matrix's own rows and columns."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from blockwright.core.arguments import as_number
from blockwright.interop import shards
from blockwright.nn import blocks
from blockwright.nn.hooks import tracking
from blockwright.nn.layer import SparseLayer
from blockwright.nn.relayout import MATRIX_STATE
from blockwright.ops.on_cpu import real_type
from blockwright.optim.base import BlockOptimizer, Closure, Group, loss_of


class _Dense:
    """A tensor, as its first axis by all the others."""

    def __init__(self, grad: Tensor) -> None:
        self.grad, self.count = grad.flatten(1), grad.numel()

    def means(self, squares: Tensor) -> tuple[Tensor, Tensor]:
        return squares.mean(1), squares.mean(0)

    def overall(self, rows: Tensor) -> Tensor:
        return rows.mean()

    def scaled(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self.grad * rows[:, None] * columns


class _Sparse:
    """A layer's blocks. A mean is over the weights that are present."""

    def __init__(self, grad: Tensor, layer: SparseLayer) -> None:
        starts, cols, self._shape = layer._matrix()
        rows = blocks.block_rows_of(starts, len(grad))
        sides = zip((rows, cols), grad.shape[1:], self._shape, strict=True)
        # Padding, which is all zeros here, counts towards the last row or column.
        self._places = [
            blocks.positions(own, side).clamp_max(size - 1) for own, side, size in sides
        ]
        self._inside = blocks.without_padding(torch.ones_like(grad), rows, cols, self._shape)
        self.grad = blocks.without_padding(grad, rows, cols, self._shape)
        self._counts = self._sums(self._inside)
        self.count = self._counts[0].sum()

    def _sums(self, values: Tensor) -> list[Tensor]:
        return [
            values.new_zeros(size).index_add_(0, places.flatten(), values.sum(axis).flatten())
            for places, size, axis in zip(self._places, self._shape, (2, 1), strict=True)
        ]

    def means(self, squares: Tensor) -> tuple[Tensor, Tensor]:
        pairs = zip(self._sums(squares * self._inside), self._counts, strict=True)
        rows, columns = (total / count.clamp_min(1) for total, count in pairs)
        return rows, columns

    def overall(self, rows: Tensor) -> Tensor:
        return rows @ (self._counts[0] / self.count)

    def scaled(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self.grad * rows[self._places[0]][:, :, None] * columns[self._places[1]][:, None]


class Adafactor(BlockOptimizer):
    """It keeps a mean squared gradient for each row and each column, or each element of a vector.

    There is no momentum, and `lr` is absolute. An update's root mean square is at most `clip`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 5e-4,
        beta: float = 0.999,
        eps: float = 1e-30,
        clip: float = 1.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "beta": beta, "eps": eps, "clip": clip})

    def add_param_group(self, param_group: Group) -> None:
        own = self.defaults | param_group
        as_number(own["lr"], "lr")
        as_number(own["beta"], "beta", below=1)
        for name in ("eps", "clip"):
            as_number(own[name], name, least=1e-37)
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Closure = None) -> Any:
        loss, layers = loss_of(closure), tracking.layers_by_values()
        for group, values, grad in self._with_gradients():
            if values.numel():
                update, count = self._update(
                    group,
                    values,
                    shards.gather_whole(grad).to(real_type(values.dtype)),
                    layers.get(values),
                )
                size = (update.square().sum() / count).sqrt()
                rate = group["lr"] / (size / group["clip"]).clamp_min(1)
                values.sub_(shards.shard_like(update.view(values.shape) * rate, values))
        return loss

    def _update(
        self, group: Group, values: Tensor, grad: Tensor, layer: SparseLayer | None
    ) -> tuple[Tensor, Any]:
        state, beta = self.state[values], group["beta"]
        step = state["step"] = int(state.get("step", 0)) + 1
        share = (1 - beta) / (1 - beta**step)

        def running(name: str, latest: Tensor) -> Tensor:
            # Only an empty row or column has zero, and it starts afresh when it gets a block.
            old = shards.gather_whole(state.get(name, latest))
            state[name] = torch.where((old == 0) | (latest == 0), latest, old.lerp(latest, share))
            return state[name].clamp_min(group["eps"])  # type: ignore[no-any-return]

        if grad.dim() < 2:
            return grad * running("exp_avg_sq", grad.square() + group["eps"]).rsqrt(), grad.numel()
        matrix = _Dense(grad) if layer is None else _Sparse(grad, layer)
        rows, columns = map(
            running, MATRIX_STATE, matrix.means(matrix.grad.square() + group["eps"])
        )
        return matrix.scaled(
            rows.rsqrt(), columns.rsqrt() * matrix.overall(rows).sqrt()
        ), matrix.count
