"""Thin blocks on the vendor's dense product, which is often the faster for them.

The blocks are unpacked in every call, since nothing tells us for certain when weights change.
"""

import functools
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from blockwright.gpu.common.tables import tables_of
from blockwright.gpu.sparse.sampled import empty_values
from blockwright.layout import Layout
from blockwright.layout.geometry import Pair


@functools.cache
def warn_of_thin_blocks(block: Pair) -> None:
    warnings.warn(
        f"blocks of {block[0]}x{block[1]} are too thin for a GPU's matrix units, so such layers "
        "run as dense products and gain no speed; prune with block=64 or 128 for a GPU",
        stacklevel=1,
    )


class DenseBlocks:
    """Moves blocks into and out of a dense matrix. Axes after a block's two are kept."""

    def __init__(self, layout: Layout, place: torch.device) -> None:
        self._tables = tables = tables_of(layout, place)
        self._shape, (height, width), (rows, cols) = layout.shape, layout.block, layout.grid
        # Inputs first, as within a block of `Layout.pack`, so that thin blocks are runs in memory.
        self._axes, self._padded = (cols, width, rows, height), (cols * width, rows * height)
        indices = tables.get_or_make(
            DenseBlocks, lambda: tables.upload(layout.block_cols, layout.block_rows)
        )
        block_cols, block_rows = (table[: layout.nnz] for table in indices)
        self._index = block_cols, slice(None), block_rows

    def unpack(self, values: Tensor) -> Tensor:
        """From [block, row, column, ...] to [output, input, ...]."""
        self._tables.hold()
        dense, (outs, ins) = values.new_zeros(*self._axes, *values.shape[3:]), self._shape
        dense[self._index] = values.transpose(1, 2)
        return dense.view(*self._padded, *values.shape[3:])[:ins, :outs].transpose(0, 1)

    def pack(self, dense: Tensor) -> Tensor:
        """The inverse, with zeros past the matrix's edge."""
        self._tables.hold()
        dense, (outs, ins), rest = dense.transpose(0, 1), self._shape, dense.shape[2:]
        if self._padded != (ins, outs):
            spare = 0, self._padded[1] - outs, 0, self._padded[0] - ins
            dense = F.pad(dense, (0, 0) * len(rest) + spare)
        return dense.reshape(*self._axes, *rest)[self._index].transpose(1, 2)


def _apply_gate(values: Tensor, gate: Tensor | None) -> Tensor:
    if gate is None:
        return values
    factors = gate[:, None, None]
    return torch.where(factors == 0, 0, values * factors).to(values.dtype)


class VendorProduct:
    """As `SparseProduct`, but with no activation."""

    def __init__(self, x: Tensor, layout: Layout, *, transposed: bool) -> None:
        self._blocks, self._transposed = DenseBlocks(layout, x.device), transposed

    def __call__(
        self, x: Tensor, values: Tensor, gate: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        weight = self._blocks.unpack(_apply_gate(values, gate))
        with torch.autocast(x.device.type if x.is_cuda else "cpu", enabled=False):
            y = F.linear(x, weight.T if self._transposed else weight, bias)
        # Autograd forbids changing in place a view that a custom function made.
        return y.contiguous().detach()


class VendorSampledProduct:
    """As `SampledProduct`."""

    def __init__(self, a: Tensor, layout: Layout) -> None:
        self._blocks, self._shape = DenseBlocks(layout, a.device), (layout.nnz, *layout.block)

    def __call__(self, a: Tensor, b: Tensor, gate: Tensor | None, _: None = None) -> Tensor:
        with torch.autocast(a.device.type if a.is_cuda else "cpu", enabled=False):
            blocks = _apply_gate(self._blocks.pack((b @ a.T).T), gate)
        return empty_values(a, *self._shape).copy_(blocks)
