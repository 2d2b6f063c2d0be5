"""A convolution with thin blocks as the vendor's dense one. It is called as `on_gpu` is."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import grad as conv_gradients

from blockwright.gpu.sparse.vendor import DenseBlocks
from blockwright.layout.window import Window
from blockwright.ops.conv.chunks import ConvSpec, empty_like_images
from blockwright.ops.on_cpu import empty_values


def _shift(images: Tensor, offsets: Sequence[int], size: Sequence[int]) -> Tensor:
    """The images moved by `offsets` within a frame of `size`, which is otherwise zero."""
    padding: list[int] = []
    frame = [slice(None)] * 2
    for length, offset, wanted in zip(images.shape[2:], offsets, size, strict=True):
        padding[:0] = max(offset, 0), max(wanted - offset - length, 0)
        frame.append(slice(max(-offset, 0), max(-offset, 0) + wanted))
    return (F.pad(images, padding) if any(padding) else images)[tuple(frame)]


def _pad_fine(fine: Tensor, window: Window, coarse_size: Sequence[int]) -> Tensor:
    axes = zip(coarse_size, window.kernel, window.stride, window.dilation, strict=True)
    reach = [(count - 1) * stride + (taps - 1) * gap + 1 for count, taps, stride, gap in axes]
    return _shift(fine, window.padding, reach)


def product(
    source: Tensor,
    values: Tensor,
    bias: Tensor | None,
    conv: ConvSpec,
    size: Sequence[int],
    backward: bool,
) -> Tensor:
    layout, window, zeros = conv.layout, conv.window, [0] * len(size)
    blocks = values.unflatten(2, (layout.block[1], *window.kernel))
    weight = DenseBlocks(layout, source.device).unpack(blocks)
    weight = weight.transpose(0, 1) if conv.transposed else weight  # [coarse, fine, ...]
    into_fine = conv.transposed != backward
    images = source if into_fine else _pad_fine(source, window, size)
    geometry = window.stride, zeros, window.dilation, into_fine, zeros, 1
    sums = torch.convolution(images, weight, None, *geometry)
    if into_fine:
        sums = _shift(sums, [-before for before in window.padding], size)
    result = empty_like_images(source, layout.shape[backward], size)
    if bias is None:
        return result.copy_(sums)
    return torch.add(sums, bias.reshape(-1, *[1] * len(size)), out=result)


def sampled(dy: Tensor, x: Tensor, conv: ConvSpec) -> Tensor:
    layout, window = conv.layout, conv.window
    fine, coarse = (dy, x) if conv.transposed else (x, dy)
    of_weight = getattr(conv_gradients, f"conv{len(window.kernel)}d_weight")
    shape = coarse.shape[1], fine.shape[1], *window.kernel
    padded = _pad_fine(fine, window, coarse.shape[2:])
    grad = of_weight(padded, shape, coarse, window.stride, 0, window.dilation)
    blocks = DenseBlocks(layout, x.device).pack(grad.transpose(0, 1) if conv.transposed else grad)
    (rows, cols), taps = layout.block, window.taps
    return empty_values(x, layout.nnz, rows, cols * taps, dtype=x.dtype).copy_(blocks.flatten(2))
