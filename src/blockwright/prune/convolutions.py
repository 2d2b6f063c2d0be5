"""Pruning convolutions: each is a linear layer on its patches, whose blocks span every tap."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from blockwright.layout import Layout
from blockwright.layout.geometry import Pair
from blockwright.nn.conv import Convolution, channels_first, sparse_class_of
from blockwright.prune.layers import working_dtype
from blockwright.prune.replacing import check_finite, problem_of
from blockwright.prune.report import leave_note
from blockwright.prune.scores import strongest_blocks
from blockwright.prune.statistics import InputStatistics

_PATCH_ELEMENTS = 2**24  # of one call's sample


def _blank(dense: nn.Module, layout: Layout) -> Convolution:
    return (sparse_class_of(dense) or Convolution)._blank(dense, layout)


def patches(dense: Any, x: Tensor) -> Tensor:
    """[patch, in x taps] for a seeded sample of the outputs."""
    conv = _blank(dense, Layout.from_indices([], [], (dense.out_channels, dense.in_channels), 1))
    x = x if x.dim() == conv._axes + 2 else x[None]
    counts, (x, before) = conv._output_size(x.shape[2:]), conv._padded(x)
    total = len(x) * int(np.prod(counts))
    wanted = min(total, max(_PATCH_ELEMENTS // (conv.in_channels * conv._taps), 1))
    chosen = np.random.default_rng(0).choice(total, wanted, replace=False)
    image, *places = np.unravel_index(chosen[:, None], (max(len(x), 1), *counts))
    indices, is_inside = [image], np.ones((wanted, conv._taps), bool)
    for axis, taps in enumerate(np.unravel_index(np.arange(conv._taps), conv.kernel_size)):
        source, between = conv._sources(axis, places[axis], taps, before[axis])
        is_inside &= np.logical_not(between) & (source >= 0) & (source < x.shape[axis + 2])
        indices.append(source * is_inside)
    seen = x.movedim(1, -1)[tuple(torch.from_numpy(own).to(x.device) for own in indices)]
    return seen.masked_fill(torch.from_numpy(~is_inside[..., None]).to(x.device), 0).mT.flatten(1)


def pruned_convolution(
    name: str, dense: Any, sparsity: float, block: Pair, inputs: InputStatistics | None
) -> Convolution:
    """By magnitude, or with `inputs` by least squares."""
    weight = channels_first(dense).detach().to(working_dtype(dense.weight))
    taps, bias, note = weight.shape[2], dense.bias, "pruned by magnitude"
    problem = None if inputs is None else problem_of(name, dense, inputs)
    scores = weight if problem is None else problem.importance().unflatten(1, (-1, taps))
    largest = scores.abs().max().clamp_min(torch.finfo(scores.dtype).tiny)
    lengths = torch.linalg.vector_norm(scores / largest, dim=2)
    layout = strongest_blocks(lengths, block, sparsity, balanced=problem is not None)
    if problem is not None:
        columns = np.repeat(layout.to_mask(), block[1] * taps, 1)[:, : weight[0].numel()]
        with torch.autocast(weight.device.type, enabled=False):
            flat, bias = problem.solve(Layout(columns, (block[0], 1), weight.flatten(1).shape))
        check_finite(
            name, dense, flat.to(dense.weight), None if bias is None else bias.to(dense.weight)
        )
        weight, note = flat.view_as(weight), f"refitted on {problem.inputs.rows:,} patches"
    sparse = _blank(dense, layout)
    sparse._take(sparse._packed(weight.to(dense.weight)), dense.weight, bias)
    if sparse.bias is not None:
        sparse.bias.requires_grad_(dense.bias.requires_grad)
    leave_note(sparse, note)
    return sparse
