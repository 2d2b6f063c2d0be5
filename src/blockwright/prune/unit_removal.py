"""Optimal Brain Surgeon by heads and neurons: the order in which they go, and what each costs.

With the units in order of importance, let the covariance of the reader's inputs x be L L'. Its
output is then (W L) z, where z = L^-1 x is the part of each input that the earlier ones do not
predict. Removing the last units and refitting the rest just drops the last of z, so one
factorisation gives every width. The loss rises by the square of what the gradients make of that.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from blockwright.core.integers import ceil_div
from blockwright.cpu.products import matmul
from blockwright.prune.allocation import allocate_units
from blockwright.prune.branches import Branch, narrow_branch
from blockwright.prune.editing import ModelEditor
from blockwright.prune.layers import weight_of, working_dtype
from blockwright.prune.replacing import working_parameters
from blockwright.prune.statistics import InputStatistics

_LEAST_DAMPING, _MOST_DAMPING = 0.003, 0.1
_STEPS_TO_HALVE = 6
_MOST_CORRELATION = 0.3
_GRADIENT_ROWS = 1 << 15


Objective = Callable[[], Tensor]
"""Runs a batch, and projects its result in a random direction."""


def _trace_readers(
    model: nn.Module, branches: Sequence[Branch], objectives: Iterable[Objective]
) -> Iterator[Iterable[tuple[Tensor, Tensor]]]:
    """For each batch, each reader's inputs and its outputs' gradients."""
    inputs, outputs = list[Tensor](), list[Tensor]()

    def record(layer: nn.Module, args: Any, y: Tensor) -> Tensor:
        inputs.append(args[0].detach())
        outputs.append(y.requires_grad_())  # the model may be frozen
        return y.clone()  # and may go on in place

    for objective in objectives:
        with ExitStack() as stack, torch.enable_grad():
            for branch in branches:
                stack.enter_context(
                    model.get_submodule(branch.reader).register_forward_hook(record)
                )
            gradients = torch.autograd.grad(objective(), outputs, materialize_grads=True)
        yield zip(inputs, gradients, strict=True)
        inputs.clear()
        outputs.clear()


class _ReaderStatistics:
    def __init__(self, weight: Tensor) -> None:
        outputs, inputs = weight.shape
        self.inputs = InputStatistics(inputs, working_dtype(weight), weight.device)
        self.gradients = InputStatistics(outputs, working_dtype(weight), weight.device)
        self._typical: Tensor | None = None

    def add(self, x: Tensor, gradient: Tensor) -> None:
        """A token counts by its gradient's norm. In a classifier's last layer, most have none."""
        rows = gradient.flatten(0, -2).float()
        norms = torch.linalg.vector_norm(rows, dim=1)
        if self._typical is None:
            self._typical = norms.mean().clamp_min(1e-30)
        self.inputs.add(x.flatten(0, -2), norms / self._typical + 1e-3)
        if self.gradients.rows < _GRADIENT_ROWS:
            self.gradients.add(rows / self._typical)


def _damp(moments: Tensor, share: float) -> Tensor:
    moments.diagonal().add_(share * moments.diagonal().mean() + 1e-12)
    return moments


def _leans_on_cheaper(inverse: Tensor) -> Tensor:
    """Two neurons that repeat each other are both cheap, but only while the other stays."""
    scales = inverse.diagonal().rsqrt()
    return ((inverse * scales * scales[:, None]).triu(1).abs() > _MOST_CORRELATION).any(1)


def _order_units(weight: Tensor, covariance: Tensor, unit: int) -> Tensor:
    """The most important first. The cheapest go a few at a time, and the rest are refitted."""
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
    left, removed = torch.arange(len(inverse) // unit, device=weight.device), []
    within = torch.arange(unit, device=weight.device)
    while count := len(left):
        squares = inverse.view(count, unit, count, unit).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        columns = weight.T.unflatten(0, (count, unit))
        solved = columns / squares if unit == 1 else torch.linalg.solve(squares, columns)
        order = (solved * columns).sum((1, 2)).argsort(descending=True)
        staying, going = order.tensor_split([count - ceil_div(count, 2 * _STEPS_TO_HALVE)])
        if unit == 1:
            waits = _leans_on_cheaper(inverse[going][:, going])
            staying, going = torch.cat([staying, going[waits]]), going[~waits]
        removed.append(left[going])
        kept, lost = ((units[:, None] * unit + within).flatten() for units in (staying, going))
        update = torch.linalg.solve(inverse[lost][:, lost], across := inverse[lost][:, kept])
        weight = weight[:, kept] - matmul(weight[:, lost], update)
        inverse = inverse[kept][:, kept] - matmul(across.T, update)
        left = left[staying]
    return torch.cat(removed[::-1])


class UnitRanking:
    """A branch's units in order of importance, and what it costs to keep only the first."""

    def __init__(self, model: nn.Module, branch: Branch, statistics: _ReaderStatistics) -> None:
        self.branch, reader = branch, model.get_submodule(branch.reader)
        weight, self._bias = working_parameters(reader)
        self._dtype = weight_of(reader).dtype
        if not statistics.inputs.rows:
            raise ValueError(f"layer {branch.reader!r} was given no finite inputs")
        scarcity = weight.shape[1] / statistics.inputs.effective_rows
        damping = min(max(scarcity / 4, _LEAST_DAMPING), _MOST_DAMPING)
        covariance = _damp(statistics.inputs.second_moment(centred=self._bias is not None), damping)
        # Errors count by how much the loss feels each direction of the output.
        felt = torch.linalg.cholesky(
            _damp(statistics.gradients.second_moment(centred=False), _MOST_DAMPING)
        )
        self.order = _order_units(matmul(felt.T, weight), covariance, branch.unit)
        self._channels = channels = branch.channels_of(self.order)
        self._weight = weight[:, channels]
        self._mean = statistics.inputs.mean[channels] * (self._bias is not None)
        self._factor = torch.linalg.cholesky(covariance[channels][:, channels])
        self._squares = weight.new_zeros(len(self.order) + 1)
        self._maps: tuple[Tensor, Tensor] | None = None

    def add_costs(self, x: Tensor, gradient: Tensor) -> None:
        """A sequence's tokens are summed before squaring, since their errors may add up."""
        if self._maps is None:
            identity = torch.eye(len(self._factor)).to(self._factor)
            whiten = torch.linalg.solve_triangular(self._factor, identity, upper=False)
            self._maps = whiten.T.to(x), matmul(self._weight, self._factor).to(x)
        z = matmul((x[..., self._channels] - self._mean).to(x), self._maps[0])
        by_token = z * matmul(gradient.to(x), self._maps[1])
        effects = by_token.view(len(x), -1, x.shape[-1]).sum(1, dtype=self._squares.dtype)
        by_unit = effects.unflatten(1, (-1, self.branch.unit)).sum(2)
        self._squares[:-1] += by_unit.flip(1).cumsum(1).square().sum(0).flip(0)

    @property
    def costs(self) -> Tensor:
        """For each n from 0, the rise in the loss if only the best n units stay."""
        # Measured directly, removing all of a branch costs about twice this estimate.
        removed = torch.linspace(1, 0, len(self._squares))
        costs = self._squares.double().cpu() * (1 + removed**2)
        return costs.flip(0).cummax(0).values.flip(0)

    @torch.no_grad()
    def keep(self, model: nn.Module, count: int, editor: ModelEditor | None = None) -> None:
        """Narrow the branch to its best `count` units, and refit its reader."""
        width = count * self.branch.unit
        kept = self._factor[:, :width]
        weight = torch.linalg.solve_triangular(
            kept[:width], self._weight @ kept, upper=False, left=False
        )
        shift = self._weight @ self._mean - weight @ self._mean[:width]
        bias = None if self._bias is None else (self._bias + shift).to(self._dtype)
        narrow_branch(model, self.branch, self.order[:count], weight.to(self._dtype), bias, editor)


@torch.no_grad()
def rank_units(
    model: nn.Module,
    runner: nn.Module,
    branches: Sequence[Branch],
    fitting: Iterable[Objective],
    judging: Iterable[Objective],
) -> list[UnitRanking]:
    """The objectives run `runner`, which is `model` or a copy of it in a narrower type.

    Costs come from other batches than the fit does, where they would look smaller than they are.
    """
    sums = [_ReaderStatistics(weight_of(model.get_submodule(b.reader))) for b in branches]
    for calls in _trace_readers(runner, branches, fitting):
        for statistics, call in zip(sums, calls, strict=True):
            statistics.add(*call)
    rankings = [UnitRanking(model, branch, sums.pop(0)) for branch in branches]
    for calls in _trace_readers(runner, branches, judging):
        for ranking, call in zip(rankings, calls, strict=True):
            ranking.add_costs(*call)
    return rankings


def keep_cheapest(
    model: nn.Module,
    rankings: Sequence[UnitRanking],
    prices: Sequence[Tensor],
    budget: float,
    editor: ModelEditor | None = None,
) -> None:
    """Narrow the branches, at the least cost, to `prices` that total at most `budget`."""
    costs, units = [one.costs for one in rankings], [one.branch.unit for one in rankings]
    if not all(row.isfinite().all() for row in costs):
        raise ValueError("the model's outputs or gradients are not finite on this data")
    for ranking, count in zip(rankings, allocate_units(costs, prices, units, budget), strict=True):
        if count < len(ranking.order):
            ranking.keep(model, count, editor)
