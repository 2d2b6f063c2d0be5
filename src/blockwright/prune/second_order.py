"""One-shot pruning by the optimal brain surgeon, layer after layer.

Each layer is fitted on what the already pruned layers give it, to what the dense model's layer
gave, so it also makes up for the errors before it.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockwright.interop.ranks import Ranks
from blockwright.layout import Layout
from blockwright.layout.geometry import Pair, grid_of
from blockwright.nn import Linear
from blockwright.prune import reordering, sensitivity
from blockwright.prune.allocation import share_out
from blockwright.prune.calibration import Batch, no_statistics
from blockwright.prune.layers import weight_of
from blockwright.prune.refit import LeastSquares
from blockwright.prune.replacing import problem_of, refitted, replacement
from blockwright.prune.report import note_of
from blockwright.prune.sensitivity import Survey, batch_number
from blockwright.prune.surgeon import removal_costs
from blockwright.prune.surgery import Surgery, evaluating
from blockwright.prune.sweep import Sweep, transformer_layer_of

# A token counts by its gradient's length. On DistilBERT at 80%, the squared error of held-out
# logits was 3.2 so, and 4.1 by the square of it, which leaves too few tokens that count.
_TOKEN_POWER = 0.5
_SAMPLED_BLOCK_ROWS = 4


class Monitor(Protocol):
    def progress(self, task: str, done: int, total: int) -> None: ...

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        """The result of `compute`, or the one that an interrupted run stored under this name."""


class Unmonitored:
    def progress(self, task: str, done: int, total: int) -> None:
        pass

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        return compute()


class SparsityTarget(NamedTuple):
    sparsity: float
    block: Pair
    uniform: bool


def prune(
    model: nn.Module,
    surgery: Surgery,
    layers: dict[str, nn.Module],
    batches: Sequence[Batch],
    goal: SparsityTarget,
    monitor: Monitor,
    ranks: Ranks,
) -> dict[str, Linear]:
    """The sparse layers, for those that the batches reach. Reordered copies replace `layers`."""
    modes = {name: layer.training for name, layer in layers.items()}
    device = weight_of(next(iter(layers.values()))).device
    with evaluating(model), torch.autocast(device.type, enabled=False):
        pruner = _Pruner(model, layers, batches, goal, monitor, ranks)
        if goal.sparsity:
            pruner.reorder(surgery)
        pruned = pruner.prune(pruner.allocate())
    return {name: layer.train(modes[name]) for name, layer in pruned.items()}


class _Pruner:
    def __init__(
        self,
        model: nn.Module,
        layers: dict[str, nn.Module],
        batches: Sequence[Batch],
        goal: SparsityTarget,
        monitor: Monitor,
        ranks: Ranks,
    ) -> None:
        self.model, self.layers, self.batches = model, layers, batches
        self.goal, self.monitor, self.ranks = goal, monitor, ranks
        self.survey = Survey(**monitor.remember("survey", self._survey))
        self.unit_of = {name: transformer_layer_of(model, name) for name in layers}

    def _survey(self) -> dict[str, Any]:
        counter = iter(range(1, 2 * len(self.batches) + 1))

        def step() -> None:
            self.monitor.progress("Measuring sensitivity", next(counter), len(self.batches))

        found = sensitivity.survey(Sweep(self.model, self.batches), self.layers, step, self.ranks)
        return {field.name: getattr(found, field.name) for field in dataclasses.fields(found)}

    def _orders(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The new order of some layers' outputs, and of some layers' inputs."""
        survey, layers = self.survey, self.layers
        outputs: dict[str, Tensor] = {}
        inputs: dict[str, Tensor] = {}
        smallest = Sweep(self.model, self.batches[:1])
        for writers, reader in reordering.hidden_layers(smallest, layers, survey):
            own = {name: layers[name] for name in writers}
            inputs[reader] = reordering.unit_order(own, survey, max(self.goal.block))
            outputs |= dict.fromkeys(writers, inputs[reader])
        return outputs, inputs

    def reorder(self, surgery: Surgery) -> None:
        survey, layers, (outputs, inputs) = self.survey, self.layers, self.ranks.first(self._orders)
        for name in {*outputs, *inputs}:
            made = reordering.reordered(
                layers[name], outputs=outputs.get(name), inputs=inputs.get(name)
            )
            layers[name] = surgery.replace(layers[name], made)
        for name, order in outputs.items():
            survey.outputs[name] = survey.outputs[name][order]

    def _stages(self, task: str, *sweeps: Sweep, whole_units: bool) -> Iterator[list[str]]:
        """The layers in order, a few at a time, telling the sweeps what is finished."""
        waiting = [name for stage in self.survey.stages for name in stage]
        total, stages = len(waiting), self.survey.stages
        if whole_units:
            runs = groupby(stages, lambda stage: self.unit_of[stage[0]] or stage[0])
            stages = [[name for stage in run for name in stage] for _, run in runs]
        for stage in stages:
            self.monitor.progress(task, total - len(waiting), total)
            yield stage
            del waiting[: len(stage)]
            unit = self.unit_of[stage[-1]]
            is_done = all(self.unit_of[name] is not unit for name in waiting)
            if unit is not None and is_done and stage[-1] in self.survey.called_once:
                for sweep in sweeps:
                    sweep.finish(unit)
        self.monitor.progress(task, total, total)

    def _problems(
        self, stage: list[str], sweep: Sweep, dense: Sweep | None = None
    ) -> Iterator[tuple[str, LeastSquares]]:
        """Of those layers that see any row. With `dense`, its outputs are the targets."""
        layers = {name: self.layers[name] for name in stage}
        statistics = {name: no_statistics(layer) for name, layer in layers.items()}
        weights = {name: self._token_weights(name) for name in stage}
        for batch in range(len(sweep)):
            seen = sweep.watch(batch, layers, self.survey.called_once)
            wanted = dense.watch(batch, layers, self.survey.called_once) if dense else None
            for name, calls in seen.items():
                for call, (x, y) in enumerate(calls):
                    own, lacking = weights[name].get((batch_number(batch, self.ranks), call)), None
                    if wanted and [c.y.shape for c in wanted[name]] == [c.y.shape for c in calls]:
                        lacking = wanted[name][call].y - y
                    fits = own is not None and len(own) == len(x)
                    statistics[name].add(x, own if fits else None, lacking)
        for name, layer in layers.items():
            inputs = statistics.pop(name)
            inputs.sum_over(self.ranks)
            if inputs.rows or inputs.non_finite_rows:
                yield name, problem_of(name, layer, inputs)

    def _token_weights(self, name: str) -> dict[tuple[int, int], Tensor]:
        tempered = {key: own**_TOKEN_POWER for key, own in self.survey.tokens.get(name, {}).items()}
        mean = torch.cat(list(tempered.values())).mean() if tempered else 1
        return {key: own / mean + 1e-3 for key, own in tempered.items()}

    def _costs(self, name: str, problem: LeastSquares, *, sampled: bool) -> Tensor:
        """For all block rows, or a few, spread from the least important to the most."""
        weight, height = problem.importance(), self.goal.block[0]
        if name in self.survey.outputs:
            weight = weight * self.survey.outputs[name].sqrt()[:, None]
        strips = F.pad(weight, (0, 0, 0, -len(weight) % height)).unflatten(0, (-1, height))
        if sampled and len(strips) > (count := max(_SAMPLED_BLOCK_ROWS, len(strips) // 12)):
            ranks = ((torch.arange(count) + 0.5) * len(strips) / count).long()
            weight = strips[strips.square().sum((1, 2)).argsort()[ranks]].flatten(0, 1)
        # Scaled first, so that the squares of very large or very small weights stay in range.
        largest = weight.abs().max().clamp_min(torch.finfo(weight.dtype).tiny)
        rows, cols = grid_of(weight.shape, self.goal.block)  # type: ignore[arg-type]
        first, end = (rows * n // self.ranks.size for n in (self.ranks.rank, self.ranks.rank + 1))
        costs = weight.new_zeros(rows, cols)
        if end > first:
            own = slice(first, end)
            costs[own] = removal_costs(weight / largest, problem.hessian(), self.goal.block, own)
        self.ranks.sum(costs)
        return costs.double() * largest.double() ** 2

    def _sampled_costs(self) -> dict[str, Tensor]:
        dense = Sweep(self.model, self.batches)
        return {
            name: self._costs(name, problem, sampled=True).flatten()
            for stage in self._stages("Sharing out the sparsity", dense, whole_units=True)
            for name, problem in self._problems(stage, dense)
            if name in self.survey.outputs
        }

    def allocate(self) -> dict[str, int]:
        """How many blocks each layer keeps."""
        grids = {
            name: grid_of(weight_of(self.layers[name]).shape, self.goal.block)  # type: ignore[arg-type]
            for stage in self.survey.stages
            for name in stage
        }
        needs_costs = self.goal.sparsity and not self.goal.uniform and len(grids) > 1
        costs = self.monitor.remember("costs", self._sampled_costs) if needs_costs else {}
        blocks = {name: rows * cols for name, (rows, cols) in grids.items()}
        return self.ranks.first(lambda: share_out(blocks, costs, self.goal.sparsity))

    def prune(self, kept: Mapping[str, int]) -> dict[str, Linear]:
        dense, sparse = Sweep(self.model, self.batches), Sweep(self.model, self.batches)
        pruned: dict[str, Linear] = {}

        def fit(stage: list[str]) -> dict[str, Any]:
            results = {}
            for name, problem in self._problems(stage, sparse, dense if pruned else None):
                layout = self._layout(name, self._costs(name, problem, sampled=False), kept[name])
                made = self.ranks.first(partial(refitted, name, self.layers[name], problem, layout))
                unfelt = "" if name in self.survey.outputs else "; no gradient reaches it"
                results[name] = made.state_dict(), f"{note_of(made)}{unfelt}"
            return results

        task = f"Pruning to {self.goal.sparsity:.0%}"
        for stage in self._stages(task, dense, sparse, whole_units=False):
            key = f"layers-{self.goal.sparsity!r}-{len(pruned)}-{stage[0]}"
            for name, stored in self.monitor.remember(key, lambda s=stage: fit(s)).items():  # type: ignore[misc]
                pruned[name] = self._restored(name, *stored)
                sparse.forwards[self.layers[name]] = _forward_of(pruned[name])
        return pruned

    def _layout(self, name: str, costs: Tensor, kept: int) -> Layout:
        best = costs.flatten().argsort(descending=True, stable=True)[:kept]
        shape, cols = weight_of(self.layers[name]).shape, costs.shape[1]
        return Layout.from_indices(best // cols, best % cols, shape, self.goal.block)

    def _restored(self, name: str, state: dict[str, Tensor], note: str) -> Linear:
        layer = self.layers[name]
        indices = state["row_starts"], state["block_cols"]
        layout = Layout.from_compressed(*indices, weight_of(layer).shape, self.goal.block)
        return replacement(layer, layout.unpack(state["values"]), state.get("bias"), layout, note)


def _forward_of(layer: Linear) -> Callable[..., Tensor]:
    def forward(*args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = *args, *kwargs.values()
        if x.is_cpu:
            return layer.forward(x)
        return F.linear(x, layer.layout.unpack(layer.values), layer.bias)

    return forward
