"""The convolution on a GPU, as sparse products with a view of the planes whose rows overlap.

Each pixel's channels lie together, so a shift is a number of columns. The layout is repeated at
each tap's shift, and the kernels read only the columns that have blocks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from blockwright.gpu.common.tables import tables_of
from blockwright.gpu.sparse.tiles import prefers_vendor
from blockwright.gpu.sparse.vendor import warn_of_thin_blocks
from blockwright.layout import Layout
from blockwright.layout.window import TapShift
from blockwright.ops import on_gpu
from blockwright.ops.conv import chunks, on_vendor
from blockwright.ops.conv.chunks import ConvSpec, FilledPlanes
from blockwright.tuning.choice import RULE


class _UnfoldedLayout(NamedTuple):
    """The layout repeated at each tap's shift, and which block and tap each new block is."""

    layout: Layout
    blocks: Tensor
    taps: Tensor
    is_padding: Tensor | None
    """[block, 1, column]: the planes have zeros there, but the weights may hold anything."""


def _unfold_layout(
    source: FilledPlanes, layout: Layout, tap_shifts: Sequence[TapShift], backward: bool
) -> _UnfoldedLayout:
    phases, tables = len(source.planes), tables_of(layout, source.planes.device)

    def make() -> _UnfoldedLayout:
        out_axis, in_axis = int(backward), int(not backward)
        indices, width = (layout.block_rows, layout.block_cols), layout.block[in_axis]
        taps, phase, shift = np.array(tap_shifts).T
        firsts = ((shift - shift.min()) * phases + phase) * layout.grid[in_axis]
        rows, cols = (
            np.repeat(indices[out_axis], len(tap_shifts)),
            (indices[in_axis][:, None] + firsts).ravel(),
        )
        shape = layout.shape[out_axis], int(firsts.max() + layout.grid[in_axis]) * width
        unfolded = Layout.from_indices(rows, cols, shape, (layout.block[out_axis], width))
        blocks, tap_index = np.divmod(np.lexsort((cols, rows)), len(tap_shifts))
        past = (
            indices[in_axis][blocks, None, None] * width + np.arange(width) >= layout.shape[in_axis]
        )
        uploaded = tables.upload(blocks, taps[tap_index], past)
        is_padding = uploaded[2][: past.size].view(past.shape) if past.any() else None
        block_numbers, tap_numbers = (table[: len(blocks)] for table in uploaded[:2])
        return _UnfoldedLayout(unfolded, block_numbers, tap_numbers, is_padding)

    made = tables.get_or_make((_UnfoldedLayout, phases, tuple(tap_shifts), backward), make)
    tables.hold()
    return made


def _rows(source: FilledPlanes, tap_shifts: Sequence[TapShift], width: int) -> Tensor:
    first = source.planes[:, :, source.first + min(tap.shift for tap in tap_shifts) :]
    return first.as_strided((source.pixels, width), (source.planes.stride(2), 1))


class _GpuConvBackend:
    chunk_bytes = 512 << 20

    def zeros(self, like: Tensor, phases: int, channels: int, places: int) -> Tensor:
        return like.new_zeros(places, phases, channels).permute(1, 2, 0)

    def product(
        self,
        source: FilledPlanes,
        values: Tensor,
        layout: Layout,
        tap_shifts: Sequence[TapShift],
        backward: bool,
    ) -> Tensor:
        unfolded = _unfold_layout(source, layout, tap_shifts, backward)
        weights = values[unfolded.blocks, :, :, unfolded.taps]
        weights = weights.mT if backward else weights
        if unfolded.is_padding is not None:
            weights = weights.masked_fill(unfolded.is_padding.bool(), 0)
        rows = _rows(source, tap_shifts, unfolded.layout.shape[1])
        return on_gpu.linear(rows, weights, unfolded.layout, None, None, None).T

    def add_sampled(
        self,
        values: Tensor,
        dy: FilledPlanes,
        x: FilledPlanes,
        layout: Layout,
        tap_shifts: Sequence[TapShift],
    ) -> None:
        unfolded = _unfold_layout(x, layout, tap_shifts, False)
        grads = dy.planes[0, : layout.shape[0], dy.first : dy.first + dy.pixels]
        rows = _rows(x, tap_shifts, unfolded.layout.shape[1])
        weight_grad = on_gpu.sampled_matmul(grads, rows.T, unfolded.layout, None)
        values[unfolded.blocks, :, :, unfolded.taps] += weight_grad


def _takes_vendor(images: Tensor, conv: ConvSpec, *, backward: bool) -> bool:
    block, pixels = conv.layout.block, images.numel() // max(images.shape[1], 1)
    if prefers_vendor(block[::-1] if backward else block, conv.layout.density, pixels, RULE):
        warn_of_thin_blocks(block)
        return True
    return False


def product(
    source: Tensor,
    values: Tensor,
    bias: Tensor | None,
    conv: ConvSpec,
    size: Sequence[int],
    backward: bool,
) -> Tensor:
    if all(size) and _takes_vendor(source, conv, backward=backward):
        return on_vendor.product(source, values, bias, conv, size, backward)
    return chunks.product(_GpuConvBackend(), source, values, bias, conv, size, backward)


def sampled(dy: Tensor, x: Tensor, conv: ConvSpec) -> Tensor:
    if dy.numel() and _takes_vendor(x, conv, backward=False):
        return on_vendor.sampled(dy, x, conv)
    return chunks.sampled(_GpuConvBackend(), dy, x, conv)
