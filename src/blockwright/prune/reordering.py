"""Reordering a feed-forward network's hidden units, so that those alike share their blocks.

Which layers may be reordered together is found by trying it, so it needs no list of architectures.
"""

import copy
from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from blockwright.prune.layers import weight_of
from blockwright.prune.sensitivity import Survey, results_of
from blockwright.prune.sweep import Sweep, replace_forwards

_POWER_STEPS = 6


def hidden_layers(
    sweep: Sweep, layers: Mapping[str, nn.Module], survey: Survey
) -> list[tuple[list[str], str]]:
    """Each set of layers that write hidden units, with the one layer that reads them."""
    found = []
    with torch.no_grad():
        expected = results_of(sweep.run(0))
        for writers, (reader, *others) in pairwise(survey.stages):
            size = weight_of(layers[reader]).shape[1]
            if (
                not others
                and all(weight_of(layers[name]).shape[0] == size for name in writers)
                and all(name in survey.called_once for name in (*writers, reader))
                and all(name in survey.outputs for name in writers)
                and _is_free(sweep, [layers[name] for name in writers], layers[reader], expected)
            ):
                found.append((writers, reader))
    return found


def _is_free(
    sweep: Sweep, writers: Sequence[nn.Module], reader: nn.Module, expected: list[Tensor]
) -> bool:
    """Whether shuffling the units between them changes nothing but an activation's last bits."""
    order = torch.randperm(weight_of(reader).shape[1], generator=torch.Generator().manual_seed(0))
    forwards = {w: lambda x, f=w.forward: f(x)[..., order] for w in writers}
    inputs: list[Tensor] = []
    read = reader.forward

    def unshuffled(x: Tensor) -> Tensor:
        inputs.append(x[..., order.argsort()])
        return read(inputs[-1])  # type: ignore[no-any-return]

    def as_it_was(x: Tensor) -> Tensor:
        inputs.append(x)
        return read(x)  # type: ignore[no-any-return]

    try:
        with replace_forwards({**forwards, reader: unshuffled}):
            got = results_of(sweep.run(0))
        with replace_forwards({reader: as_it_was}):
            sweep.run(0)
        pairs = [*zip(got, expected, strict=True), (inputs[0], inputs[1])]
        return all(
            (a - b).abs().max() <= 64 * torch.finfo(b.dtype).eps * b.abs().max()
            if b.element_size() > 2
            else torch.equal(a, b)
            for a, b in pairs
        )
    except (RuntimeError, TypeError, ValueError):
        return False


def unit_order(writers: Mapping[str, nn.Module], survey: Survey, height: int) -> Tensor:
    """Units in runs of `height` that matter about as much, and use the same inputs."""
    usage = torch.cat(
        [
            weight_of(layer).detach().abs()
            * survey.outputs[name].sqrt()[:, None]
            * survey.input_spread(name)
            for name, layer in writers.items()
        ],
        1,
    )
    usage = (usage / usage.max()).nan_to_num(0, 0)
    return _halved(usage, torch.arange(len(usage), device=usage.device), height)


def _halved(usage: Tensor, units: Tensor, height: int) -> Tensor:
    """Cut the units in two along the direction in which they differ most, and so on down."""
    if len(units) <= height:
        return units
    centred = usage[units] - usage[units].mean(0)
    places = centred.sum(1)
    for _ in range(_POWER_STEPS):
        places = nn.functional.normalize(centred @ (places @ centred), dim=0, eps=1e-30)
    units, half = units[places.argsort(descending=True, stable=True)], len(units) // 2
    parts = units.tensor_split([max(half // height, 1) * height])
    return torch.cat([_halved(usage, part, height) for part in parts])


def reordered(layer: nn.Module, *, outputs: Tensor | None, inputs: Tensor | None) -> nn.Module:
    """A copy of a dense layer."""
    made = copy.deepcopy(layer)
    with torch.no_grad():
        weight, bias = weight_of(made), made._parameters.get("bias")
        if inputs is not None:
            weight.copy_(weight[:, inputs])
        if outputs is not None:
            weight.copy_(weight[outputs])
            if bias is not None:
                bias.copy_(bias[outputs])
    return made
