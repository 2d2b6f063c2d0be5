"""Reordering a feed-forward network's hidden units, so that those alike share their blocks.

Which layers may be reordered together is found by trying it, so it needs no list of architectures.
"""

import copy
from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import Tensor, nn

from blockwright.nn.conv import sparse_class_of
from blockwright.prune.editing import replace_forwards
from blockwright.prune.layers import bias_of, weight_of
from blockwright.prune.runner import CalibrationRunner
from blockwright.prune.sensitivity import Sensitivity, result_tensors

_POWER_STEPS = 6


def find_hidden_units(
    runner: CalibrationRunner, layers: Mapping[str, nn.Module], sensitivity: Sensitivity
) -> list[tuple[list[str], str]]:
    """Each set of layers that write hidden units, with the one layer that reads them."""
    groups = []
    with torch.no_grad():
        expected = result_tensors(runner.run(0))
        for writers, (reader, *others) in pairwise(sensitivity.stages):
            size = weight_of(layers[reader]).shape[1]
            if (
                not others
                and not any(sparse_class_of(layers[name]) for name in (*writers, reader))
                and all(weight_of(layers[name]).shape[0] == size for name in writers)
                and all(name in sensitivity.called_once for name in (*writers, reader))
                and all(name in sensitivity.outputs for name in writers)
                and _can_permute(runner, [layers[w] for w in writers], layers[reader], expected)
            ):
                groups.append((writers, reader))
    return groups


def _can_permute(
    runner: CalibrationRunner, writers: list[nn.Module], reader: nn.Module, expected: list[Tensor]
) -> bool:
    """Whether shuffling the units between them changes nothing but an activation's last bits."""
    order = torch.randperm(weight_of(reader).shape[1], generator=torch.Generator().manual_seed(0))
    forwards = {w: lambda x, f=w.forward: f(x)[..., order] for w in writers}
    inputs: list[Tensor] = []
    read = reader.forward

    def read_unshuffled(x: Tensor) -> Tensor:
        inputs.append(x[..., order.argsort()])
        return read(inputs[-1])  # type: ignore[no-any-return]

    def read_unchanged(x: Tensor) -> Tensor:
        inputs.append(x)
        return read(x)  # type: ignore[no-any-return]

    try:
        with replace_forwards({**forwards, reader: read_unshuffled}):
            actual = result_tensors(runner.run(0))
        with replace_forwards({reader: read_unchanged}):
            runner.run(0)
        pairs = [*zip(actual, expected, strict=True), (inputs[0], inputs[1])]
        return all(
            (a - b).abs().max() <= 64 * torch.finfo(b.dtype).eps * b.abs().max()
            if b.element_size() > 2
            else torch.equal(a, b)
            for a, b in pairs
        )
    except (RuntimeError, TypeError, ValueError):
        return False


def order_units(writers: Mapping[str, nn.Module], sensitivity: Sensitivity, height: int) -> Tensor:
    """Units in runs of `height` that matter about as much, and use the same inputs."""
    usage = torch.cat(
        [
            weight_of(layer).detach().abs()
            * sensitivity.outputs[name].sqrt()[:, None]
            * sensitivity.input_std(name)
            for name, layer in writers.items()
        ],
        1,
    )
    usage = (usage / usage.max()).nan_to_num(0, 0)
    return _bisect_units(usage, torch.arange(len(usage), device=usage.device), height)


def _bisect_units(usage: Tensor, units: Tensor, height: int) -> Tensor:
    """Cut the units in two along the direction in which they differ most, and so on down."""
    if len(units) <= height:
        return units
    centred = usage[units] - usage[units].mean(0)
    projections = centred.sum(1)
    for _ in range(_POWER_STEPS):
        projections = nn.functional.normalize(centred @ (projections @ centred), dim=0, eps=1e-30)
    units, half = units[projections.argsort(descending=True, stable=True)], len(units) // 2
    parts = units.tensor_split([max(half // height, 1) * height])
    return torch.cat([_bisect_units(usage, part, height) for part in parts])


def reorder_layer(layer: nn.Module, outputs: Tensor | None, inputs: Tensor | None) -> nn.Module:
    """A copy of a dense layer, with its outputs and its inputs in these orders."""
    permuted = copy.deepcopy(layer)
    with torch.no_grad():
        weight, bias = weight_of(permuted), bias_of(permuted)
        if inputs is not None:
            weight.copy_(weight[:, inputs])
        if outputs is not None:
            weight.copy_(weight[outputs])
            if bias is not None:
                bias.copy_(bias[outputs])
    return permuted
