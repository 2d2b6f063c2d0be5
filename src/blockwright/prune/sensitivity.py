"""How much an error in each layer's outputs matters to the model's, by measurement.

One backward pass from a random direction in the model's output gives an unbiased estimate of the
Gauss-Newton matrix. Its diagonal is kept as a weight for each output and a weight for each token.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from blockwright.interop import compat
from blockwright.interop.ranks import ALONE, Ranks
from blockwright.prune.layers import input_of, weight_of, working_dtype
from blockwright.prune.padding import PaddingFilter
from blockwright.prune.rows import LayerRows
from blockwright.prune.runner import CalibrationRunner, transformer_layer_of


@dataclass
class Sensitivity:
    """What one pass over the batches shows. Its fields are the keys of a stored, resumable run."""

    stages: list[list[str]] = field(default_factory=list)
    """The layers that were called, in order. Those of one stage read the same tensor."""
    called_once: list[str] = field(default_factory=list)
    """The layers called exactly once in every batch, as was their transformer layer."""
    outputs: dict[str, Tensor] = field(default_factory=dict)
    """Each output's sum of squared gradients."""
    tokens: dict[str, dict[tuple[int, int], Tensor]] = field(default_factory=dict)
    """Each row's squared gradient, by (batch, call). Batches are numbered across ranks."""
    moments: dict[str, Tensor] = field(default_factory=dict)
    """[3, inputs]: the sums of each input's powers 0, 1 and 2."""

    def merge(self, other: "Sensitivity") -> None:
        """Take in another rank's batches, which may have reached other layers."""
        known = set(self.moments)
        unseen = ([name for name in stage if name not in known] for stage in other.stages)
        self.stages += filter(None, unseen)
        self.called_once = [name for name in self.called_once if name in other.called_once]
        for ours, theirs in ((self.outputs, other.outputs), (self.moments, other.moments)):
            ours.update({name: ours.get(name, 0) + sums for name, sums in theirs.items()})
        for name, weights in other.tokens.items():
            self.tokens.setdefault(name, {}).update(weights)

    def input_std(self, name: str) -> Tensor:
        count, total, squares = self.moments[name]
        return torch.sqrt(((squares - total.square() / count) / count).clamp_min(0))


def batch_number(batch: int, ranks: Ranks) -> int:
    """As if one list had been dealt out to the ranks in turn."""
    return batch * ranks.size + ranks.rank


def result_tensors(output: Any) -> list[Tensor]:
    """The tensors that a model is run for."""
    if isinstance(output, Mapping):
        parts = {name: part for name, part in output.items() if isinstance(part, Tensor)}
        parts = {name: part for name, part in parts.items() if name != "loss"} or dict(output)
        output = parts.get("logits", list(parts.values()))
    leaves = compat.tree_leaves(output)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def project_randomly(result: Tensor, *, are_logits: bool, generator: torch.Generator) -> Tensor:
    """Logits matter as they move their distribution, so they get the Fisher matrix."""
    direction = torch.randn(result.shape, generator=generator).to(result.device)
    if are_logits:
        probabilities = result.detach().float().softmax(-1)
        direction = direction * probabilities.sqrt()
        direction = direction - probabilities * direction.sum(-1, keepdim=True)
    return (result * direction).sum()


def random_objective(
    output: Any, real_rows: Callable[[Tensor], Tensor], generator: torch.Generator
) -> Tensor | None:
    terms = []
    for result in result_tensors(output):
        if not result.requires_grad or result.is_nested:
            continue
        by_token = result.dim() == 3 and isinstance(output, Mapping) and "logits" in output
        result = real_rows(result) if result.dim() == 3 else result
        terms.append(project_randomly(result, are_logits=by_token, generator=generator))
    return torch.stack(terms).sum() if terms else None


class _SensitivityMeter:
    def __init__(self, runner: CalibrationRunner, layers: Mapping[str, nn.Module]) -> None:
        self._runner, self._layers = runner, layers
        self.sensitivity = Sensitivity(tokens=defaultdict(dict))
        self._parents = {name: transformer_layer_of(runner.model, name) for name in layers}
        self._called_once = set(layers)
        self._last_input: Tensor | None = None

    def run(self, batch: int, number: int, *, gradients: bool) -> None:
        # Every layer's output depends on this, so its gradient passes through them all.
        probe = torch.zeros((), requires_grad=True)
        calls: Counter[object] = Counter()
        arguments = self._runner.arguments(batch)
        with ExitStack() as stack, torch.set_grad_enabled(gradients):
            for name, layer in self._layers.items():
                hook = self._make_hook(name, number, arguments, calls, probe)
                stack.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
            for parent in {parent for parent in self._parents.values() if parent is not None}:
                counting = parent.register_forward_pre_hook(lambda m, _: calls.update([m]))
                stack.enter_context(counting)
            output = self._runner.run(batch)
            # The output is padded as the last layer's input is.
            last = self.sensitivity.stages[-1][-1] if self.sensitivity.stages else ""
            padding = PaddingFilter(self._runner.model, last)
            real_rows = partial(padding.real_rows, arguments=arguments)
            objective = random_objective(output, real_rows, torch.Generator().manual_seed(number))
            if objective is not None:
                torch.autograd.grad(objective, probe, allow_unused=True)
        self._called_once -= {
            name
            for name, parent in self._parents.items()
            if calls[name] != 1 or (parent is not None and calls[parent] != 1)
        }
        self.sensitivity.called_once = sorted(self._called_once)

    def _make_hook(
        self, name: str, batch: int, arguments: Any, calls: Counter[object], probe: Tensor
    ) -> Callable[..., Tensor]:
        as_rows, sensitivity = (
            LayerRows(self._runner.model, name, self._layers[name]),
            self.sensitivity,
        )
        dtype = working_dtype(weight_of(self._layers[name]))

        def on_call(_: nn.Module, args: Any, kwargs: Any, y: Tensor) -> Tensor:
            x, call = input_of(args, kwargs), calls[name]
            calls[name] += 1
            if name not in sensitivity.moments:
                if x is not self._last_input:
                    sensitivity.stages.append([])
                sensitivity.stages[-1].append(name)
            self._last_input = x
            rows = as_rows.inputs(x.detach(), y, arguments).to(dtype).nan_to_num(0, 0, 0)
            sums = rows.new_full(rows.shape[1:], len(rows)), rows.sum(0), rows.square().sum(0)
            sensitivity.moments[name] = sensitivity.moments.get(name, 0) + torch.stack(sums)
            if not torch.is_grad_enabled() or y.is_nested:
                return y

            def on_gradient(grad: Tensor) -> None:
                squares = as_rows.outputs(grad, arguments).to(dtype).square().nan_to_num(0, 0)
                sensitivity.outputs[name] = sensitivity.outputs.get(name, 0) + squares.sum(0) * (
                    as_rows.outputs_for_a_row(grad, len(squares))
                )
                sensitivity.tokens[name][batch, call] = squares.sum(1)

            y = y + probe
            y.register_hook(on_gradient)
            return y

        return on_call


def measure_sensitivity(
    runner: CalibrationRunner,
    layers: Mapping[str, nn.Module],
    on_batch_done: Callable[[], object],
    ranks: Ranks = ALONE,
) -> Sensitivity:
    """A model that cannot be differentiated gets no `outputs` and no `tokens`."""
    for gradients in (True, False):
        meter = _SensitivityMeter(runner, layers)
        try:
            for batch in range(len(runner)):
                meter.run(batch, batch_number(batch, ranks), gradients=gradients)
                on_batch_done()
        except RuntimeError:
            if not gradients:
                raise
        else:
            break
    merged, *others = ranks.from_each(meter.sensitivity)
    for other in others:
        merged.merge(other)
    with_gradient = {name for name, total in merged.outputs.items() if 0 < total.sum() < torch.inf}
    merged.outputs = {name: merged.outputs[name] for name in with_gradient}
    merged.tokens = {name: merged.tokens[name] for name in with_gradient}
    return merged
