"""Pruning a mixture's experts, each on the tokens that are routed to it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockwright.interop.ranks import Ranks
from blockwright.layout import Layout, patterns
from blockwright.layout.arrays import input_major
from blockwright.layout.geometry import Pair, grid_of
from blockwright.nn.experts import Experts, activate, stack_layouts
from blockwright.nn.hf.experts import dense_layers
from blockwright.nn.layer_state import stored_layout
from blockwright.nn.stacked import StackedLinear
from blockwright.prune.allocation import allocate_blocks
from blockwright.prune.calibration import Batch
from blockwright.prune.editing import eval_mode
from blockwright.prune.layers import working_dtype
from blockwright.prune.optimal_brain_surgeon import removal_costs
from blockwright.prune.refit import LeastSquaresProblem
from blockwright.prune.report import set_note
from blockwright.prune.runner import CalibrationRunner, transformer_layer_of
from blockwright.prune.scores import safe_scale, strongest_blocks
from blockwright.prune.second_order import PruningMonitor, SparsityTarget
from blockwright.prune.statistics import InputStatistics

Stack = tuple[Tensor, Tensor | None]
"""The experts' weights, [expert, out, in], and their biases."""


class _RoutedTokens(NamedTuple):
    x: Tensor
    choices: Tensor
    weights: Tensor

    def of_expert(self, expert: int) -> tuple[Tensor, Tensor]:
        """Its tokens, and how much an error counts in each."""
        tokens, slots = (self.choices == expert).nonzero().T
        return self.x[tokens], self.weights[tokens, slots].float().square().clamp_min(1e-12)


def _stacks_of(experts: nn.Module) -> list[Stack]:
    if isinstance(experts, Experts):
        return [experts.up.to_weight(), experts.down.to_weight()]
    return dense_layers(experts)


def _apply_expert(stack: Stack, expert: int, x: Tensor) -> Tensor:
    weight, bias = stack
    return F.linear(x.to(weight.dtype), weight[expert], None if bias is None else bias[expert])


class _ExpertsPruner:
    """For one module. Without `tokens`, it goes by magnitude."""

    def __init__(
        self,
        name: str,
        dense: Any,
        tokens: _RoutedTokens | None,
        target: SparsityTarget,
        method: str | None,
        ranks: Ranks,
    ) -> None:
        self._name, self._tokens, self._target, self._ranks = name, tokens, target, ranks
        self._is_second_order, self._dense = method != "least_squares", _stacks_of(dense)
        self.activation = dense.activation if isinstance(dense, Experts) else dense.act_fn
        (count, width, _), hidden = self._dense[0][0].shape, self._dense[1][0].shape[2]
        self._activate = partial(activate, activation=self.activation, gated=width != hidden)
        rows = [0 if tokens is None else int((tokens.choices == one).sum()) for one in range(count)]
        self._rows = [int(total) for total in ranks.sums(*rows)]

    def _dense_stack(self, pruned_up: Stack | None) -> Stack:
        """The one to prune next: the first, until that is done."""
        return self._dense[0 if pruned_up is None else 1]

    def _build_problem(self, expert: int, pruned_up: Stack | None) -> LeastSquaresProblem:
        assert self._tokens is not None
        (x, shares), stack, residual = (
            self._tokens.of_expert(expert),
            self._dense_stack(pruned_up),
            None,
        )
        weight, dtype = stack[0][expert], working_dtype(stack[0])
        if pruned_up is not None:
            wanted, x = (
                self._activate(_apply_expert(one, expert, x)) for one in (self._dense[0], pruned_up)
            )
            residual = F.linear((wanted - x).to(dtype), weight.to(dtype))
        inputs = InputStatistics(weight.shape[1], dtype, weight.device)
        inputs.add(x, shares, residual)
        inputs.sum_over(self._ranks)
        if not inputs.rows:
            raise ValueError(
                f"every calibration input of an expert in {self._name!r} holds NaN or infinity"
            )
        bias = None if stack[1] is None else stack[1][expert].to(dtype)
        return LeastSquaresProblem(weight.to(dtype), bias, inputs)

    def _choose_layouts(self, used: Sequence[int], pruned_up: Stack | None) -> dict[int, Layout]:
        """By the second-order method, the experts compete for blocks, so busy ones keep more."""
        (sparsity, block, *_), shape = self._target, self._dense_stack(pruned_up)[0].shape[1:]
        problems = ((expert, self._build_problem(expert, pruned_up)) for expert in used)
        if not self._is_second_order:
            return {
                expert: strongest_blocks(problem.importance(), block, sparsity, balanced=True)
                for expert, problem in problems
            }
        costs, (rows, cols) = {}, grid_of(shape, block)  # type: ignore[arg-type]
        for expert, problem in problems:
            largest = safe_scale(weight := problem.importance())
            found = removal_costs(weight / largest, problem.hessian(), block).flatten().double()
            costs[str(expert)] = found * largest.double() ** 2 * problem.inputs.total_weight
        contested = {} if self._target.uniform else costs
        kept = allocate_blocks(dict.fromkeys(costs, rows * cols), contested, sparsity)
        best = {
            key: cost.argsort(descending=True, stable=True)[: kept[key]]
            for key, cost in costs.items()
        }
        return {
            int(key): Layout.from_indices(at // cols, at % cols, shape, block)
            for key, at in best.items()
        }

    def _prune_stack(self, pruned_up: Stack | None) -> tuple[Stack, Layout]:
        (sparsity, block, *_), (dense, biases) = self._target, self._dense_stack(pruned_up)
        weight, bias = torch.zeros_like(dense), None if biases is None else biases.clone()
        used = [expert for expert, rows in enumerate(self._rows) if rows]
        chosen = self._choose_layouts(used, pruned_up)
        # Different machines may round differently, so one rank decides.
        layouts = self._ranks.on_first(lambda: chosen)
        for expert in range(len(dense)):
            if expert in layouts:
                weight[expert], fitted = self._build_problem(expert, pruned_up).solve(
                    layouts[expert]
                )
                if bias is not None and fitted is not None:
                    bias[expert] = fitted
            elif self._target.drops_unused_experts and used:
                layouts[expert] = Layout.from_indices([], [], dense.shape[1:], block)
                if bias is not None:
                    bias[expert] = 0
            else:
                weight[expert] = matrix = dense[expert].to(working_dtype(dense))
                layouts[expert] = strongest_blocks(matrix, block, sparsity, balanced=False)
        if not weight.isfinite().all():
            raise ValueError(f"refitting the experts in {self._name!r} overflows {weight.dtype}")
        stack = self._ranks.on_first(lambda: (weight, bias))
        return stack, stack_layouts([layouts[expert] for expert in range(len(dense))])

    def _describe(self) -> str:
        if not (used := [rows for rows in self._rows if rows]):
            return "pruned by magnitude"
        note = f"refitted on {min(used):,} to {max(used):,} rows an expert"
        if unused := self._rows.count(0):
            fate = "dropped" if self._target.drops_unused_experts else "pruned by magnitude"
            note += f"; {unused} that no token chose {'were' if unused > 1 else 'was'} {fate}"
        return note

    def prune(self) -> list[tuple[dict[str, Tensor], str]]:
        """Each layer's state, and its note."""
        stack, layout = self._prune_stack(None)
        up = StackedLinear.from_weight(*stack, layout)
        stack, layout = self._prune_stack(up.to_weight())
        down = StackedLinear.from_weight(*stack, layout)
        return [(layer.state_dict(), self._describe()) for layer in (up, down)]


def _restore(dense: Any, stored: Sequence[tuple[dict[str, Tensor], str]]) -> Experts:
    """With the dtype and the trainability of `dense`."""
    layers, is_ours = [], isinstance(dense, Experts)
    originals = (
        [(one.values, one.bias) for one in (dense.up, dense.down)]
        if is_ours
        else dense_layers(dense)
    )
    sizes = (
        [(one.experts, one.out_features, one.in_features) for one in (dense.up, dense.down)]
        if is_ours
        else [weight.shape for weight, _ in originals]
    )
    for (state, note), (weight, bias), (count, outs, ins) in zip(
        stored, originals, sizes, strict=True
    ):
        layout = stored_layout(state, "", tuple(state["matrix_shape"].tolist()))
        layer = StackedLinear(count, ins, outs, layout, device="meta", dtype=weight.dtype)
        layer._materialize(input_major(state["values"].to(weight)), weight, state.get("bias"))
        if layer.bias is not None and bias is not None:
            layer.bias.requires_grad_(bias.requires_grad)
        set_note(layer, note)
        layers.append(layer)
    return Experts(*layers, dense.activation if is_ours else dense.act_fn)  # type: ignore[call-arg]


def prune_experts_at_random(dense: Any, block: Pair, sparsity: float, seed: int) -> Experts:
    """For transformers' experts."""

    def make_layer(weight: Tensor, bias: Tensor | None) -> StackedLinear:
        layouts = [patterns.random(one.shape, block, 1 - sparsity, seed=seed) for one in weight]
        return StackedLinear.from_weight(weight, bias, stack_layouts(layouts))

    up, down = (make_layer(*layer) for layer in dense_layers(dense))
    return Experts(up, down, dense.act_fn)


def _find_called_once(runner: CalibrationRunner, modules: Sequence[nn.Module]) -> set[nn.Module]:
    once = set(modules)
    for batch in range(len(runner)):
        calls = Counter[nn.Module]()
        with ExitStack() as stack:
            for module in set(modules):
                stack.enter_context(
                    module.register_forward_pre_hook(
                        lambda one, _, calls=calls: calls.update([one])
                    )
                )
            runner.run(batch)
        once &= {module for module, count in calls.items() if count == 1}
    return once


def prune_experts(
    model: nn.Module,
    chosen: Mapping[str, nn.Module],
    batches: Sequence[Batch] | None,
    target: SparsityTarget,
    method: str | None,
    monitor: PruningMonitor,
    ranks: Ranks,
) -> dict[nn.Module, nn.Module]:
    """What is to replace each of the `chosen` modules, which come in the model's order."""
    runner, pruned = CalibrationRunner(model, batches or ()), dict[nn.Module, nn.Module]()
    parents = {name: transformer_layer_of(model, name) or dense for name, dense in chosen.items()}
    device = next(next(iter(chosen.values())).parameters()).device

    def prune_one(name: str) -> list[tuple[dict[str, Tensor], str]]:
        record = partial(runner.record_arguments, name=name, is_called_once=chosen[name] in once)
        calls = [call for batch in range(len(runner)) for call in record(batch)]
        tokens = _RoutedTokens(*map(torch.cat, zip(*calls, strict=True))) if calls else None
        return _ExpertsPruner(name, chosen[name], tokens, target, method, ranks).prune()

    with eval_mode(model), torch.no_grad(), torch.autocast(device.type, enabled=False):
        once = _find_called_once(runner, [*chosen.values(), *parents.values()])
        for number, (name, dense) in enumerate(chosen.items()):
            monitor.progress("Pruning the experts", number, len(chosen))
            key = f"experts-{target.sparsity!r}-{name}"
            pruned[dense] = _restore(dense, monitor.remember(key, partial(prune_one, name)))
            if parents[name] in once and parents[name] not in [*parents.values()][number + 1 :]:
                runner.cache_output(parents[name])
        monitor.progress("Pruning the experts", len(chosen), len(chosen))
    return {dense: sparse.train(dense.training) for dense, sparse in pruned.items()}
