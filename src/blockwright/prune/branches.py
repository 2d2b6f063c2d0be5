"""A transformer's residual branches, and narrowing them by whole heads or neurons.

They are found by trying, so there is no list of architectures.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from blockwright.nn.narrowing import full_weights, narrow_linear
from blockwright.prune.editing import ModelEditor, replace_forwards
from blockwright.prune.layers import bias_of, find_obstacle, weight_of
from blockwright.prune.runner import transformer_layer_of
from blockwright.prune.sensitivity import result_tensors

_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Branch:
    """An attention or a feed-forward network: `writers` make its units, and `reader` takes them."""

    writers: tuple[str, ...]
    reader: str
    unit: int
    """The reader's inputs that go together: 1 for a neuron, or a head's size."""
    is_divisible: bool = True
    """If not, its one unit is the whole of it."""

    @property
    def is_attention(self) -> bool:
        return self.unit > 1

    def count_units(self, model: nn.Module) -> int:
        return int(vars(model.get_submodule(self.reader))["in_features"]) // self.unit

    def channels_of(self, units: Tensor) -> Tensor:
        return (units[:, None] * self.unit + torch.arange(self.unit).to(units)).flatten()


def _head_sizes(attention: nn.Module, unit: int, before: int, after: int) -> dict[str, int]:
    """Its attributes that count its heads, or all their channels."""
    named = {k: v for k, v in vars(attention).items() if type(v) is int and "head" in k}
    counts = {k: after for k, v in named.items() if v == before and k.endswith("heads")}
    return counts | {k: after * unit for k, v in named.items() if v == before * unit and "all" in k}


def narrow_branch(
    model: nn.Module,
    branch: Branch,
    units: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    editor: ModelEditor | None = None,
) -> None:
    """Keep these units, in this order. `weight` and `bias` are the reader's new ones."""
    editor, before = editor or ModelEditor(model), branch.count_units(model)
    reader = model.get_submodule(branch.reader)
    editor.replace(reader, narrow_linear(reader, weight, bias))
    if not branch.is_divisible:
        return
    # The model's own code still runs the writers of a branch that is gone, so they keep one unit.
    units = units if len(units) else units.new_zeros(1)
    for name in branch.writers:
        layer = model.get_submodule(name)
        matrix, offsets = weight_of(layer), bias_of(layer)
        # One layer may write queries, keys and values, or a gate and what it gates.
        starts = torch.arange(0, len(matrix), before * branch.unit).to(units)
        rows = (starts[:, None] + branch.channels_of(units)).flatten()
        kept = matrix[rows], None if offsets is None else offsets[rows]
        editor.replace(layer, narrow_linear(layer, *kept))
    attention = model.get_submodule(branch.writers[0].rpartition(".")[0])
    if branch.is_attention and (sizes := _head_sizes(attention, branch.unit, before, len(units))):
        editor.set_sizes(attention, sizes)


def _find_stages(model: nn.Module, run: Callable[[], Any]) -> list[list[str]]:
    """The transformer layers' linear layers in order. Those of one stage read the same tensor."""
    calls: list[tuple[str, Tensor]] = []
    with ExitStack() as stack:
        for name, layer in model.named_modules():
            is_plain = type(layer) is nn.Linear and find_obstacle(layer) is None
            if is_plain and transformer_layer_of(model, name) is not None:
                stack.enter_context(
                    layer.register_forward_pre_hook(lambda _, x, n=name: calls.append((n, x[0])))
                )
        run()
    names, stages, last = [name for name, _ in calls], list[list[str]](), None
    for name, x in calls:
        if names.count(name) == 1:
            stages += [[]] * (x is not last)
            stages[-1].append(name)
        last = x
    return stages


def _can_narrow(model: nn.Module, branch: Branch, run: Callable[[], Any]) -> bool:
    """Whether taking out its first unit, and turning the rest, equals reading that unit as zero."""
    reader, count = model.get_submodule(branch.reader), branch.count_units(model)
    weight, bias = weight_of(reader), bias_of(reader)
    units = torch.arange(1, count, device=weight.device).flip(0)
    is_kept = torch.arange(weight.shape[1], device=weight.device) >= branch.unit
    seen: list[Tensor] = []

    def read(x: Tensor) -> Tensor:
        seen.append(x)
        return nn.functional.linear(x * is_kept, weight, bias)

    with replace_forwards({reader: read}):
        wanted = result_tensors(run())
    editor, channels = ModelEditor(model), branch.channels_of(units)
    try:
        narrow_branch(model, branch, units, weight[:, channels], bias, editor)
        narrowed = model.get_submodule(branch.reader)
        narrowed.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
        pairs = [*zip(result_tensors(run()), wanted, strict=True)]
        pairs.append((seen[1], seen[0][..., channels]))
        return all((a - b).abs().max() <= _TOLERANCE * b.abs().max() for a, b in pairs)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False
    finally:
        editor.undo()


@torch.no_grad()
def find_branches(model: nn.Module, run: Callable[[], Any]) -> list[Branch]:
    """In the order of their calls. `run` calls the model, in eval mode, on a small batch."""
    heads = getattr(getattr(model, "config", None), "num_attention_heads", None)
    branches: list[Branch] = []
    for writers, (reader, *others) in pairwise(_find_stages(model, run)):
        outputs, width = weight_of(model.get_submodule(reader)).shape
        shapes = [weight_of(model.get_submodule(name)).shape for name in writers]
        is_taken = bool(branches) and branches[-1].reader in writers
        is_together = len({transformer_layer_of(model, name) for name in (*writers, reader)}) == 1
        fits = all(outs % width == 0 and ins == outputs for outs, ins in shapes)
        if others or is_taken or not (is_together and fits):
            continue
        is_attention = sum(outs for outs, _ in shapes) == 3 * width
        full_width = (full_weights(model.get_submodule(reader)) or outputs * width) // outputs
        unit = full_width // heads if is_attention and isinstance(heads, int) else 1
        branch = Branch(tuple(writers), reader, unit)
        if (
            unit in (0, width)
            or (is_attention and unit == 1)
            or not _can_narrow(model, branch, run)
        ):
            branch = replace(branch, unit=width, is_divisible=False)
        branches.append(branch)
    return branches
