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
from torch.utils import _pytree as pytree

from blockwright.interop.ranks import ALONE, Ranks
from blockwright.prune.layers import weight_of, working_dtype
from blockwright.prune.padding import PaddingFilter
from blockwright.prune.sweep import Sweep, transformer_layer_of


@dataclass
class Survey:
    """Only tensors and plain data, so that it can be stored."""

    stages: list[list[str]] = field(default_factory=list)
    """The layers that were called, in order. Those of one stage read the same tensor."""
    called_once: list[str] = field(default_factory=list)
    """In every batch, as was the transformer layer that holds them."""
    outputs: dict[str, Tensor] = field(default_factory=dict)
    """Each output's sum of squared gradients."""
    tokens: dict[str, dict[tuple[int, int], Tensor]] = field(default_factory=dict)
    """Each row's squared gradient, by (batch, call). Batches are numbered across ranks."""
    moments: dict[str, Tensor] = field(default_factory=dict)
    """[3, inputs]: the sums of each input's powers 0, 1 and 2."""

    def add(self, other: "Survey") -> None:
        """Take in another rank's batches, which may have reached other layers."""
        known = set(self.moments)
        unseen = ([name for name in stage if name not in known] for stage in other.stages)
        self.stages += filter(None, unseen)
        self.called_once = [name for name in self.called_once if name in other.called_once]
        for ours, theirs in ((self.outputs, other.outputs), (self.moments, other.moments)):
            ours.update({name: ours.get(name, 0) + own for name, own in theirs.items()})
        for name, own in other.tokens.items():
            self.tokens.setdefault(name, {}).update(own)

    def input_spread(self, name: str) -> Tensor:
        count, total, squares = self.moments[name]
        return torch.sqrt(((squares - total.square() / count) / count).clamp_min(0))


def batch_number(batch: int, ranks: Ranks) -> int:
    """As if one list had been dealt out to the ranks in turn."""
    return batch * ranks.size + ranks.rank


def results_of(output: Any) -> list[Tensor]:
    """The tensors that a model is run for."""
    if isinstance(output, Mapping):
        parts = {name: part for name, part in output.items() if isinstance(part, Tensor)}
        parts = {name: part for name, part in parts.items() if name != "loss"} or dict(output)
        output = parts.get("logits", list(parts.values()))
    leaves = pytree.tree_leaves(output)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _random_objective(
    output: Any, real_rows: Callable[[Tensor], Tensor], generator: torch.Generator
) -> Tensor | None:
    terms = []
    for result in results_of(output):
        if not result.requires_grad or result.is_nested:
            continue
        by_token = result.dim() == 3 and isinstance(output, Mapping) and "logits" in output
        result = real_rows(result) if result.dim() == 3 else result
        direction = torch.randn(result.shape, generator=generator).to(result.device)
        if by_token:
            # A token's logits matter as they move its distribution: the Fisher matrix.
            chances = result.detach().float().softmax(-1)
            direction = direction * chances.sqrt()
            direction = direction - chances * direction.sum(-1, keepdim=True)
        terms.append((result * direction).sum())
    return torch.stack(terms).sum() if terms else None


class _Surveyor:
    def __init__(self, sweep: Sweep, layers: Mapping[str, nn.Module]) -> None:
        self._sweep, self._layers, self.survey = sweep, layers, Survey(tokens=defaultdict(dict))
        self._units = {name: transformer_layer_of(sweep.model, name) for name in layers}
        self._once = set(layers)
        self._last_input: Tensor | None = None

    def run(self, batch: int, number: int, *, gradients: bool) -> None:
        # Every layer's output depends on this, so its gradient passes through them all.
        probe = torch.zeros((), requires_grad=True)
        calls: Counter[object] = Counter()
        arguments = self._sweep.arguments(batch)
        with ExitStack() as stack, torch.set_grad_enabled(gradients):
            for name, layer in self._layers.items():
                hook = self._hook(name, number, arguments, calls, probe)
                stack.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
            for unit in {unit for unit in self._units.values() if unit is not None}:
                stack.enter_context(unit.register_forward_pre_hook(lambda m, _: calls.update([m])))
            output = self._sweep.run(batch)
            # The output is padded as the last layer's input is.
            last = self.survey.stages[-1][-1] if self.survey.stages else ""
            real_rows = partial(
                PaddingFilter(self._sweep.model, last).real_rows, arguments=arguments
            )
            objective = _random_objective(output, real_rows, torch.Generator().manual_seed(number))
            if objective is not None:
                torch.autograd.grad(objective, probe, allow_unused=True)
        self._once -= {
            name
            for name, unit in self._units.items()
            if calls[name] != 1 or (unit is not None and calls[unit] != 1)
        }
        self.survey.called_once = sorted(self._once)

    def _hook(
        self, name: str, batch: int, arguments: Any, calls: Counter[object], probe: Tensor
    ) -> Callable[..., Tensor]:
        padding, survey = PaddingFilter(self._sweep.model, name), self.survey
        real = working_dtype(weight_of(self._layers[name]))

        def on_call(_: nn.Module, args: Any, kwargs: Any, y: Tensor) -> Tensor:
            x, call = args[0] if args else next(iter(kwargs.values())), calls[name]
            calls[name] += 1
            if name not in survey.moments:
                if x is not self._last_input:
                    survey.stages.append([])
                survey.stages[-1].append(name)
            self._last_input = x
            rows = padding.real_rows(x.detach(), arguments).to(real).nan_to_num(0, 0, 0)
            sums = rows.new_full(rows.shape[1:], len(rows)), rows.sum(0), rows.square().sum(0)
            survey.moments[name] = survey.moments.get(name, 0) + torch.stack(sums)
            if not torch.is_grad_enabled() or y.is_nested:
                return y

            def on_gradient(grad: Tensor) -> None:
                squares = padding.real_rows(grad, arguments).to(real).square().nan_to_num(0, 0)
                survey.outputs[name] = survey.outputs.get(name, 0) + squares.sum(0)
                survey.tokens[name][batch, call] = squares.sum(1)

            y = y + probe
            y.register_hook(on_gradient)
            return y

        return on_call


def survey(
    sweep: Sweep, layers: Mapping[str, nn.Module], step: Callable[[], object], ranks: Ranks = ALONE
) -> Survey:
    """A model that cannot be differentiated gets a survey without weights."""
    for gradients in (True, False):
        surveyor = _Surveyor(sweep, layers)
        try:
            for batch in range(len(sweep)):
                surveyor.run(batch, batch_number(batch, ranks), gradients=gradients)
                step()
        except RuntimeError:
            if not gradients:
                raise
        else:
            break
    found, *others = ranks.each(surveyor.survey)
    for other in others:
        found.add(other)
    felt = {name for name, total in found.outputs.items() if 0 < total.sum() < torch.inf}
    found.outputs = {name: found.outputs[name] for name in felt}
    found.tokens = {name: found.tokens[name] for name in felt}
    return found
