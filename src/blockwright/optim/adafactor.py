"""Adafactor (Shazeer and Stern 2018), factored over the rows and columns of a sparse matrix."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from blockwright.core.arguments import as_number
from blockwright.interop import shards
from blockwright.nn import blocks
from blockwright.nn.hooks import tracking
from blockwright.nn.matrix import SparseMatrix
from blockwright.nn.relayout import MATRIX_STATE
from blockwright.ops.on_cpu import accumulator_dtype
from blockwright.optim.base import BlockOptimizer, Closure, ParamGroup, run_closure


class _DenseGradient:
    """A gradient as a matrix: its first axis by all the others."""

    def __init__(self, grad: Tensor) -> None:
        self.grad, self.count = grad.flatten(1), grad.numel()

    def means(self, squares: Tensor) -> tuple[Tensor, Tensor]:
        return squares.mean(1), squares.mean(0)

    def overall_mean(self, rows: Tensor) -> Tensor:
        return rows.mean()

    def scale(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self.grad * rows[:, None] * columns


class _SparseGradient:
    """A sparse layer's gradient. A mean is over the weights that are present."""

    def __init__(self, grad: Tensor, layer: SparseMatrix) -> None:
        starts, cols, self._shape = layer._structure()
        rows = blocks.block_rows_of(starts, len(grad))
        sides = zip((rows, cols), grad.shape[1:], self._shape, strict=True)
        # Padding, which is all zeros here, counts towards the last row or column.
        self._positions = [blocks.positions(i, side).clamp_max(size - 1) for i, side, size in sides]
        self._inside = blocks.without_padding(torch.ones_like(grad), rows, cols, self._shape)
        self.grad = blocks.without_padding(grad, rows, cols, self._shape)
        self._counts = self._sums(self._inside)
        self.count = self._counts[0].sum()

    def _sums(self, values: Tensor) -> list[Tensor]:
        return [
            values.new_zeros(size).index_add_(0, positions.flatten(), values.sum(axis).flatten())
            for positions, size, axis in zip(self._positions, self._shape, (2, 1), strict=True)
        ]

    def means(self, squares: Tensor) -> tuple[Tensor, Tensor]:
        pairs = zip(self._sums(squares * self._inside), self._counts, strict=True)
        rows, columns = (total / count.clamp_min(1) for total, count in pairs)
        return rows, columns

    def overall_mean(self, rows: Tensor) -> Tensor:
        return rows @ (self._counts[0] / self.count)

    def scale(self, rows: Tensor, columns: Tensor) -> Tensor:
        return (
            self.grad * rows[self._positions[0]][:, :, None] * columns[self._positions[1]][:, None]
        )


class Adafactor(BlockOptimizer):
    """Adafactor, factored over the rows and columns of a sparse layer's whole matrix.

    It keeps one mean squared gradient for each row and each column, over the weights that are
    present; PyTorch's Adafactor would factor each block. A dense tensor is taken as its first axis
    by all the others, and a vector has one mean for each element. There is no momentum and no
    weight decay.

    Args:
        params: Parameters or parameter groups, as for any PyTorch optimiser. They may be dense.
        lr: The learning rate. It is absolute, and not relative to the size of the weights.
        beta: The decay rate of the mean squared gradients, in [0, 1).
        eps: What is added to each squared gradient. It must be at least 1e-37.
        clip: The largest root mean square of a parameter's update, before `lr` multiplies it.

    Raises:
        TypeError: A setting is not a number.
        ValueError: A setting is out of range.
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

    def add_param_group(self, param_group: ParamGroup) -> None:
        settings = self.defaults | param_group
        as_number(settings["lr"], "lr")
        as_number(settings["beta"], "beta", below=1)
        for name in ("eps", "clip"):
            as_number(settings[name], name, least=1e-37)
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Closure = None) -> Any:
        """Update every parameter that has a gradient.

        Args:
            closure: A function that evaluates the model again and returns the loss.

        Returns:
            The result of `closure`, or None.

        Raises:
            TypeError: A gradient is a sparse tensor or is complex.
            RuntimeError: A layer's layout was changed without passing this optimiser along.
        """
        loss, layers = run_closure(closure), tracking.layers_by_values()
        for group, values, grad in self._with_gradients():
            if values.numel():
                grad = shards.gather_whole(grad).to(accumulator_dtype(values.dtype))
                update, count = self._compute_update(group, values, grad, layers.get(values))
                rms = (update.square().sum() / count).sqrt()
                rate = group["lr"] / (rms / group["clip"]).clamp_min(1)
                values.sub_(shards.shard_like(update.view(values.shape) * rate, values))
        return loss

    def _compute_update(
        self, group: ParamGroup, values: Tensor, grad: Tensor, layer: SparseMatrix | None
    ) -> tuple[Tensor, Any]:
        state, beta = self.state[values], group["beta"]
        step = state["step"] = int(state.get("step", 0)) + 1
        share = (1 - beta) / (1 - beta**step)

        def update_average(name: str, latest: Tensor) -> Tensor:
            # Only an empty row or column has zero, and it starts afresh when it gets a block.
            old = shards.gather_whole(state.get(name, latest))
            state[name] = torch.where((old == 0) | (latest == 0), latest, old.lerp(latest, share))
            return state[name].clamp_min(group["eps"])  # type: ignore[no-any-return]

        if grad.dim() < 2:
            return grad * update_average(
                "exp_avg_sq", grad.square() + group["eps"]
            ).rsqrt(), grad.numel()
        matrix = _DenseGradient(grad) if layer is None else _SparseGradient(grad, layer)
        means = matrix.means(matrix.grad.square() + group["eps"])
        rows, columns = map(update_average, MATRIX_STATE, means)
        update = matrix.scale(rows.rsqrt(), columns.rsqrt() * matrix.overall_mean(rows).sqrt())
        return update, matrix.count
