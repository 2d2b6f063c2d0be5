"""What a layer takes and gives, as rows: a linear layer's real tokens, or a convolution's patches.

A convolution is a linear layer on its patches, whose blocks span every tap.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from blockwright.layout import Layout
from blockwright.nn.conv import Convolution, sparse_class_of
from blockwright.prune.padding import PaddingFilter

_PATCH_ELEMENTS = 2**24  # of one call's sample


class PatchSampler:
    """It takes one seeded sample of a call's outputs, and of the patches that they come from."""

    def __init__(self, layer: Any) -> None:
        if sparse_class := sparse_class_of(layer):
            no_blocks = Layout.from_indices([], [], (layer.out_channels, layer.in_channels), 1)
            layer = sparse_class._empty_like(layer, no_blocks)
        self._conv: Convolution = layer

    def _as_batch(self, images: Tensor) -> Tensor:
        return images if images.dim() == self._conv._axes + 2 else images[None]

    def _choose(self, images: int, size: Any) -> tuple[np.ndarray, ...]:
        conv, total = self._conv, images * int(np.prod(size))
        count = min(total, max(_PATCH_ELEMENTS // (conv.in_channels * conv._taps), 1))
        chosen = np.random.default_rng(0).choice(total, count, replace=False)
        return np.unravel_index(chosen, (max(images, 1), *size))

    def outputs(self, y: Tensor) -> Tensor:
        """[patch, out]"""
        y = self._as_batch(y)
        return _pick_pixels(y, self._choose(len(y), y.shape[2:]))

    def inputs(self, x: Tensor, y: Tensor) -> Tensor:
        """[patch, in x taps]"""
        conv, size = self._conv, self._as_batch(y).shape[2:]
        x, before = conv._pad_input(self._as_batch(x))
        image, *positions = (index[:, None] for index in self._choose(len(x), size))
        indices, is_inside = [image], np.ones((len(image), conv._taps), bool)
        for axis, taps in enumerate(np.unravel_index(np.arange(conv._taps), conv.kernel_size)):
            source, between = conv._locate_taps(axis, positions[axis], taps, before[axis])
            is_inside &= np.logical_not(between) & (source >= 0) & (source < x.shape[axis + 2])
            indices.append(source * is_inside)
        is_outside = torch.from_numpy(~is_inside[..., None]).to(x.device)
        return _pick_pixels(x, indices).masked_fill(is_outside, 0).mT.flatten(1)


def _pick_pixels(images: Tensor, indices: Any) -> Tensor:
    at = tuple(torch.from_numpy(np.ascontiguousarray(index)).to(images.device) for index in indices)
    return images.movedim(1, -1)[at]


class LayerRows:
    """For the dense `layer` of `model` that is called `name`. `arguments` are the model's."""

    def __init__(self, model: nn.Module, name: str, layer: nn.Module) -> None:
        self._padding = PaddingFilter(model, name)
        self._outs = vars(layer).get("out_channels", 1)
        self._patches = PatchSampler(layer) if sparse_class_of(layer) else None

    def inputs(self, x: Tensor, y: Tensor, arguments: Mapping[str, Any]) -> Tensor:
        return (
            self._patches.inputs(x, y) if self._patches else self._padding.real_rows(x, arguments)
        )

    def outputs(self, y: Tensor, arguments: Mapping[str, Any]) -> Tensor:
        return self._patches.outputs(y) if self._patches else self._padding.real_rows(y, arguments)

    def outputs_for_a_row(self, y: Tensor, rows: int) -> float:
        """How many each stands for, since a convolution's are a sample."""
        return y.numel() / max(rows * self._outs, 1) if self._patches else 1
