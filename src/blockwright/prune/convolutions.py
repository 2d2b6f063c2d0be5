"""Pruning convolutions: each is a linear layer on its patches, whose blocks span every tap."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from blockwright.layout import Layout
from blockwright.layout.geometry import Pair
from blockwright.nn.conv import Convolution, sparse_class_of, weight_by_tap
from blockwright.prune.layers import working_dtype
from blockwright.prune.replacing import build_least_squares, check_finite
from blockwright.prune.report import set_note
from blockwright.prune.scores import safe_scale, strongest_blocks
from blockwright.prune.statistics import InputStatistics

_PATCH_ELEMENTS = 2**24  # of one call's sample


def _empty_like(dense: nn.Module, layout: Layout) -> Convolution:
    return (sparse_class_of(dense) or Convolution)._empty_like(dense, layout)


def sample_patches(dense: Any, x: Tensor) -> Tensor:
    """[patch, in x taps] for a seeded sample of the outputs."""
    no_blocks = Layout.from_indices([], [], (dense.out_channels, dense.in_channels), 1)
    conv = _empty_like(dense, no_blocks)
    x = x if x.dim() == conv._axes + 2 else x[None]
    counts, (x, before) = conv._output_size(x.shape[2:]), conv._pad_input(x)
    total = len(x) * int(np.prod(counts))
    samples = min(total, max(_PATCH_ELEMENTS // (conv.in_channels * conv._taps), 1))
    chosen = np.random.default_rng(0).choice(total, samples, replace=False)
    image, *positions = np.unravel_index(chosen[:, None], (max(len(x), 1), *counts))
    indices, is_inside = [image], np.ones((samples, conv._taps), bool)
    for axis, taps in enumerate(np.unravel_index(np.arange(conv._taps), conv.kernel_size)):
        source, between = conv._locate_taps(axis, positions[axis], taps, before[axis])
        is_inside &= np.logical_not(between) & (source >= 0) & (source < x.shape[axis + 2])
        indices.append(source * is_inside)
    pixels = x.movedim(1, -1)[tuple(torch.from_numpy(index).to(x.device) for index in indices)]
    return pixels.masked_fill(torch.from_numpy(~is_inside[..., None]).to(x.device), 0).mT.flatten(1)


def prune_convolution(
    name: str, dense: Any, sparsity: float, block: Pair, inputs: InputStatistics | None
) -> Convolution:
    """By magnitude, or with `inputs` by least squares."""
    weight = weight_by_tap(dense).detach().to(working_dtype(dense.weight))
    taps, bias, note = weight.shape[2], dense.bias, "pruned by magnitude"
    problem = None if inputs is None else build_least_squares(name, dense, inputs)
    scores = weight if problem is None else problem.importance().unflatten(1, (-1, taps))
    norms = torch.linalg.vector_norm(scores / safe_scale(scores), dim=2)
    layout = strongest_blocks(norms, block, sparsity, balanced=problem is not None)
    if problem is not None:
        columns = np.repeat(layout.to_mask(), block[1] * taps, 1)[:, : weight[0].numel()]
        with torch.autocast(weight.device.type, enabled=False):
            flat, bias = problem.solve(Layout(columns, (block[0], 1), weight.flatten(1).shape))
        check_finite(
            name, dense, flat.to(dense.weight), None if bias is None else bias.to(dense.weight)
        )
        weight, note = flat.view_as(weight), f"refitted on {problem.inputs.rows:,} patches"
    sparse = _empty_like(dense, layout)
    sparse._materialize(sparse._pack_weight(weight.to(dense.weight)), dense.weight, bias)
    if sparse.bias is not None:
        sparse.bias.requires_grad_(dense.bias.requires_grad)
    set_note(sparse, note)
    return sparse
