"""One-shot pruning by Optimal Brain Surgeon, layer after layer.

Each layer is fitted on what the already pruned layers give it, to what the dense model's layer
gave, so it also makes up for the errors before it.
"""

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
from blockwright.nn.layer import SparseLayer
from blockwright.prune import reordering
from blockwright.prune.allocation import allocate_blocks
from blockwright.prune.calibration import Batch, empty_statistics
from blockwright.prune.editing import ModelEditor, eval_mode
from blockwright.prune.layers import taps_of, weight_of
from blockwright.prune.optimal_brain_surgeon import removal_costs
from blockwright.prune.refit import LeastSquaresProblem
from blockwright.prune.replacing import (
    block_of_taps,
    build_least_squares,
    make_sparse_layer,
    refit_layer,
)
from blockwright.prune.report import note_of
from blockwright.prune.runner import CalibrationRunner, transformer_layer_of
from blockwright.prune.scores import safe_scale
from blockwright.prune.sensitivity import Sensitivity, batch_number, measure_sensitivity

# A token is weighted by its gradient's norm. On DistilBERT at 80%, the squared error of held-out
# logits was 3.2 with that, and 4.1 with its square, which leaves too few tokens that count.
_TOKEN_POWER = 0.5
_SAMPLED_BLOCK_ROWS = 4


class PruningMonitor(Protocol):
    """Shows a run's progress, and stores its steps so that it can be resumed."""

    def progress(self, task: str, done: int, total: int) -> None: ...

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        """The result of `compute`, or the one that an interrupted run stored under this name."""


class NullMonitor:
    def progress(self, task: str, done: int, total: int) -> None:
        pass

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        return compute()


class SparsityTarget(NamedTuple):
    sparsity: float
    block: Pair
    uniform: bool
    drops_unused_experts: bool = False


def prune_second_order(
    model: nn.Module,
    editor: ModelEditor,
    layers: dict[str, nn.Module],
    batches: Sequence[Batch],
    target: SparsityTarget,
    monitor: PruningMonitor,
    ranks: Ranks,
    pruned_before: Mapping[nn.Module, nn.Module],
) -> dict[str, SparseLayer]:
    """The sparse layers, for those that the batches reach. Reordered copies replace `layers`.

    They also make up for the errors of the modules that are to replace those in `pruned_before`.
    """
    modes = {name: layer.training for name, layer in layers.items()}
    device = weight_of(next(iter(layers.values()))).device
    with eval_mode(model), torch.autocast(device.type, enabled=False):
        pruner = _SecondOrderPruner(model, layers, batches, target, monitor, ranks)
        if target.sparsity:
            pruner.reorder(editor)
        pruned = pruner.prune(pruner.allocate(), pruned_before)
    return {name: layer.train(modes[name]) for name, layer in pruned.items()}


class _SecondOrderPruner:
    def __init__(
        self,
        model: nn.Module,
        layers: dict[str, nn.Module],
        batches: Sequence[Batch],
        target: SparsityTarget,
        monitor: PruningMonitor,
        ranks: Ranks,
    ) -> None:
        self.model, self.layers, self.batches = model, layers, batches
        self.target, self.monitor, self.ranks = target, monitor, ranks
        self.sensitivity = Sensitivity(**monitor.remember("survey", self._measure))
        self.parent_of = {name: transformer_layer_of(model, name) for name in layers}

    def _measure(self) -> dict[str, Any]:
        counter = iter(range(1, 2 * len(self.batches) + 1))

        def step() -> None:
            self.monitor.progress("Measuring sensitivity", next(counter), len(self.batches))

        runner = CalibrationRunner(self.model, self.batches)
        return vars(measure_sensitivity(runner, self.layers, step, self.ranks))

    def _choose_orders(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The new order of some layers' outputs, and of some layers' inputs."""
        sensitivity, layers = self.sensitivity, self.layers
        outputs: dict[str, Tensor] = {}
        inputs: dict[str, Tensor] = {}
        first_batch = CalibrationRunner(self.model, self.batches[:1])
        for writers, reader in reordering.find_hidden_units(first_batch, layers, sensitivity):
            writing = {name: layers[name] for name in writers}
            inputs[reader] = reordering.order_units(writing, sensitivity, max(self.target.block))
            outputs |= dict.fromkeys(writers, inputs[reader])
        return outputs, inputs

    def reorder(self, editor: ModelEditor) -> None:
        layers, (outputs, inputs) = self.layers, self.ranks.on_first(self._choose_orders)
        for name in {*outputs, *inputs}:
            permuted = reordering.reorder_layer(layers[name], outputs.get(name), inputs.get(name))
            layers[name] = editor.replace(layers[name], permuted)
        for name, order in outputs.items():
            self.sensitivity.outputs[name] = self.sensitivity.outputs[name][order]

    def _stages(
        self, task: str, *runners: CalibrationRunner, by_transformer_layer: bool
    ) -> Iterator[list[str]]:
        """Yield the layers in order, a few at a time. `runners` cache what is finished."""
        waiting = [name for stage in self.sensitivity.stages for name in stage]
        total, stages = len(waiting), self.sensitivity.stages
        if by_transformer_layer:
            runs = groupby(stages, lambda stage: self.parent_of[stage[0]] or stage[0])
            stages = [[name for stage in run for name in stage] for _, run in runs]
        for stage in stages:
            self.monitor.progress(task, total - len(waiting), total)
            yield stage
            del waiting[: len(stage)]
            parent = self.parent_of[stage[-1]]
            is_done = all(self.parent_of[name] is not parent for name in waiting)
            if parent is not None and is_done and stage[-1] in self.sensitivity.called_once:
                for runner in runners:
                    runner.cache_output(parent)
        self.monitor.progress(task, total, total)

    def _build_problems(
        self, stage: list[str], runner: CalibrationRunner, dense: CalibrationRunner | None = None
    ) -> Iterator[tuple[str, LeastSquaresProblem]]:
        """For each layer that sees any row. The outputs of `dense`, if given, are the targets."""
        layers = {name: self.layers[name] for name in stage}
        called_once = self.sensitivity.called_once
        statistics = {name: empty_statistics(layer) for name, layer in layers.items()}
        weights = {name: self._token_weights(name) for name in stage}
        for batch in range(len(runner)):
            recorded = runner.record_calls(batch, layers, called_once)
            targets = dense.record_calls(batch, layers, called_once) if dense else None
            for name, calls in recorded.items():
                for call, (x, y) in enumerate(calls):
                    by_token = weights[name].get((batch_number(batch, self.ranks), call))
                    residual = None
                    if targets and [c.y.shape for c in targets[name]] == [c.y.shape for c in calls]:
                        residual = targets[name][call].y - y
                    fits = by_token is not None and len(by_token) == len(x)
                    statistics[name].add(x, by_token if fits else None, residual)
        for name, layer in layers.items():
            inputs = statistics.pop(name)
            inputs.sum_over(self.ranks)
            if inputs.rows or inputs.non_finite_rows:
                yield name, build_least_squares(name, layer, inputs)

    def _token_weights(self, name: str) -> dict[tuple[int, int], Tensor]:
        squares = self.sensitivity.tokens.get(name, {})
        tempered = {key: square**_TOKEN_POWER for key, square in squares.items()}
        mean = torch.cat(list(tempered.values())).mean() if tempered else 1
        return {key: norms / mean + 1e-3 for key, norms in tempered.items()}

    def _estimate_costs(self, name: str, problem: LeastSquaresProblem, *, sampled: bool) -> Tensor:
        """The removal costs of all block rows, or of a few that span the range of importance."""
        weight, height = problem.importance(), self.target.block[0]
        if name in self.sensitivity.outputs:
            weight = weight * self.sensitivity.outputs[name].sqrt()[:, None]
        strips = F.pad(weight, (0, 0, 0, -len(weight) % height)).unflatten(0, (-1, height))
        if sampled and len(strips) > (count := max(_SAMPLED_BLOCK_ROWS, len(strips) // 12)):
            quantiles = ((torch.arange(count) + 0.5) * len(strips) / count).long()
            weight = strips[strips.square().sum((1, 2)).argsort()[quantiles]].flatten(0, 1)
        largest = safe_scale(weight)
        block = block_of_taps(self.layers[name], self.target.block)
        rows, cols = grid_of(weight.shape, block)  # type: ignore[arg-type]
        first, end = (rows * n // self.ranks.size for n in (self.ranks.rank, self.ranks.rank + 1))
        costs = weight.new_zeros(rows, cols)
        if end > first:
            share = slice(first, end)
            costs[share] = removal_costs(weight / largest, problem.hessian(), block, share)
        self.ranks.sum(costs)
        return costs.double() * largest.double() ** 2

    def _sample_costs(self) -> dict[str, Tensor]:
        dense = CalibrationRunner(self.model, self.batches)
        return {
            name: self._estimate_costs(name, problem, sampled=True).flatten()
            for stage in self._stages("Sharing out the sparsity", dense, by_transformer_layer=True)
            for name, problem in self._build_problems(stage, dense)
            if name in self.sensitivity.outputs
        }

    def _shape_of(self, name: str) -> Pair:
        """That of its layout."""
        outs, columns = weight_of(self.layers[name]).shape
        return outs, columns // taps_of(self.layers[name])

    def allocate(self) -> dict[str, int]:
        """How many blocks each layer keeps."""
        grids = {
            name: grid_of(self._shape_of(name), self.target.block)
            for stage in self.sensitivity.stages
            for name in stage
        }
        needs_costs = self.target.sparsity and not self.target.uniform and len(grids) > 1
        costs = self.monitor.remember("costs", self._sample_costs) if needs_costs else {}
        blocks = {name: rows * cols for name, (rows, cols) in grids.items()}
        sizes = {name: taps_of(self.layers[name]) for name in grids}
        return self.ranks.on_first(
            lambda: allocate_blocks(blocks, costs, self.target.sparsity, sizes)
        )

    def prune(
        self, kept: Mapping[str, int], pruned_before: Mapping[nn.Module, nn.Module]
    ) -> dict[str, SparseLayer]:
        dense = CalibrationRunner(self.model, self.batches)
        sparse = CalibrationRunner(self.model, self.batches)
        sparse.forwards |= {old: new.forward for old, new in pruned_before.items()}
        pruned: dict[str, SparseLayer] = {}

        def fit(stage: list[str]) -> dict[str, Any]:
            results = {}
            for name, problem in self._build_problems(
                stage, sparse, dense if sparse.forwards else None
            ):
                layer, layout = self.layers[name], self._choose_layout(name, problem, kept[name])
                fitted = self.ranks.on_first(partial(refit_layer, name, layer, problem, layout))
                remark = "" if name in self.sensitivity.outputs else "; no gradient reaches it"
                results[name] = fitted.state_dict(), f"{note_of(fitted)}{remark}"
            return results

        task = f"Pruning to {self.target.sparsity:.0%}"
        for stage in self._stages(task, dense, sparse, by_transformer_layer=False):
            key = f"layers-{self.target.sparsity!r}-{len(pruned)}-{stage[0]}"
            for name, stored in self.monitor.remember(key, partial(fit, stage)).items():
                pruned[name] = self._restore_layer(name, *stored)
                sparse.forwards[self.layers[name]] = _forward_of(pruned[name])
        return pruned

    def _choose_layout(self, name: str, problem: LeastSquaresProblem, kept: int) -> Layout:
        costs = self._estimate_costs(name, problem, sampled=False)
        best = costs.flatten().argsort(descending=True, stable=True)[:kept]
        shape, cols = self._shape_of(name), costs.shape[1]
        return Layout.from_indices(best // cols, best % cols, shape, self.target.block)

    def _restore_layer(self, name: str, state: dict[str, Tensor], note: str) -> SparseLayer:
        layer, indices = self.layers[name], (state["row_starts"], state["block_cols"])
        layout = Layout.from_compressed(*indices, self._shape_of(name), self.target.block)
        taps = torch.unflatten(state["values"], 2, (-1, taps_of(layer))).unbind(3)
        weight = torch.stack([layout.unpack(tap) for tap in taps], 2).flatten(1)
        return make_sparse_layer(layer, weight, state.get("bias"), layout, note)


def _forward_of(layer: SparseLayer) -> Callable[..., Tensor]:
    if not isinstance(layer, Linear):
        return layer.to_dense().forward  # type: ignore[operator,no-any-return]

    def forward(*args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = *args, *kwargs.values()
        if x.is_cpu:
            return layer.forward(x)
        return F.linear(x, layer.layout.unpack(layer.values), layer.bias)

    return forward
