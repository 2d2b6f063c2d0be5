"""Which blocks of a matrix are present."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from blockwright.core.files import PathLike
from blockwright.layout import bsr, pictures
from blockwright.layout.arrays import input_major, ops_for, to_numpy
from blockwright.layout.frozen import Frozen
from blockwright.layout.geometry import (
    BlockLike,
    Indices,
    Pair,
    as_block,
    as_indices,
    as_shape,
    check_compressed,
    grid_of,
)
from blockwright.layout.morton import blocksparse_order
from blockwright.layout.pictures import Subject

Array = TypeVar("Array")


class Layout(Frozen):
    """The present blocks of an [out, in] matrix. Immutable, hashable and picklable.

    `mask` holds one bool per block, and `block` is an int or (rows, cols). `shape` defaults to
    the mask's shape times the block's; give it when the block does not divide the matrix.

    The numbers in the blocks are kept apart, as `values` of shape [nnz, rows, cols], sorted by
    block row and then by block column.
    """

    shape: Pair
    """The matrix's (out, in)."""
    block: Pair
    """One block's (rows, cols)."""
    grid: Pair
    """How many block rows and block columns cover the matrix."""
    nnz: int
    """The number of present blocks."""

    # Native code reads these unchecked, so they are bytes, which nothing can alter.
    _row_starts: bytes
    _block_cols: bytes

    def __init__(
        self, mask: Any, block: BlockLike = (16, 1), shape: Sequence[int] | None = None
    ) -> None:
        block = as_block(block)
        mask = to_numpy(mask, "mask")
        if mask.ndim != 2:
            raise ValueError(f"mask must have two dimensions, got shape {mask.shape}")
        if mask.dtype != bool and not ((mask == 0) | (mask == 1)).all():
            raise ValueError(
                "mask must hold only booleans, or 0 and 1; "
                "for the layout of a weight matrix, use Layout.from_dense"
            )
        if shape is None:
            shape = mask.shape[0] * block[0], mask.shape[1] * block[1]
        shape = as_shape(shape)
        grid = grid_of(shape, block)
        if mask.shape != grid:
            raise ValueError(
                f"mask has shape {mask.shape}, but a {shape[0]}x{shape[1]} matrix in "
                f"{block[0]}x{block[1]} blocks needs one of shape {grid}"
            )
        rows, cols = np.nonzero(mask)
        self._build(_row_starts_of(rows, grid[0]), cols, shape, block)

    def _build(self, row_starts: Any, block_cols: Any, shape: Pair, block: Pair) -> None:
        if self.__dict__:
            raise AttributeError("a Layout is immutable")
        grid = grid_of(shape, block)
        cols = as_indices(np.array(to_numpy(block_cols, "block_cols")), "block_cols", grid[1])
        starts = as_indices(
            np.array(to_numpy(row_starts, "row_starts")), "row_starts", len(cols) + 1
        )
        check_compressed(starts, cols, grid)
        self._freeze(
            shape=shape,
            block=block,
            grid=grid,
            nnz=len(cols),
            _row_starts=starts.tobytes(),
            _block_cols=cols.tobytes(),
        )

    @classmethod
    def from_compressed(
        cls, row_starts: Any, block_cols: Any, shape: Sequence[int], block: BlockLike
    ) -> Layout:
        """The layout with these BSR indices, which are checked and copied."""
        layout = cls.__new__(cls)
        layout._build(row_starts, block_cols, as_shape(shape), as_block(block))
        return layout

    @classmethod
    def from_indices(cls, rows: Any, cols: Any, shape: Sequence[int], block: BlockLike) -> Layout:
        """The layout with a block at each (block row, block column), in any order.

        A position given twice counts once.
        """
        grid = grid_of(as_shape(shape), as_block(block))
        rows = as_indices(to_numpy(rows, "rows"), "rows", grid[0])
        cols = as_indices(to_numpy(cols, "cols"), "cols", grid[1])
        if len(rows) != len(cols):
            raise ValueError(f"rows has {len(rows)} entries but cols has {len(cols)}")
        width = max(grid[1], 1)
        positions = np.sort(rows.astype(np.int64) * width + cols)
        rows, cols = np.divmod(positions[np.diff(positions, prepend=-1) != 0], width)
        return cls.from_compressed(_row_starts_of(rows, grid[0]), cols, shape, block)

    @classmethod
    def from_dense(cls, weight: Any, block: BlockLike) -> Layout:
        """The layout of the blocks of `weight` that hold anything but zeros."""
        block = as_block(block)
        weight = ops_for(weight).convert(weight, "weight")
        if weight.ndim != 2:
            raise ValueError(f"weight must have two dimensions, got shape {tuple(weight.shape)}")
        nonzero = to_numpy(weight != 0, "weight")
        return cls(_as_blocks(nonzero, block).any(axis=(2, 3)), block, nonzero.shape)

    @classmethod
    def from_blocksparse(
        cls, layout: Any, weights: Any, *, z_order: bool = True
    ) -> tuple[Layout, Any]:
        """The layout and a copy of the values of openai/blocksparse's `BlocksparseMatMul`.

        Its `layout` is [input blocks, output blocks], and its `weights` are [blocks, in, out].
        """
        present, weights = to_numpy(layout, "layout"), ops_for(weights).convert(weights, "weights")
        if present.ndim != 2 or weights.ndim != 3 or len(weights) != np.count_nonzero(present):
            raise ValueError(
                f"a layout of shape {present.shape} with {np.count_nonzero(present)} blocks does "
                f"not fit weights of shape {tuple(weights.shape)}, which must be [blocks, in, out]"
            )
        made = cls(present.T != 0, (weights.shape[2], weights.shape[1]))
        own = blocksparse_order(made.block_cols, made.block_rows) if z_order else range(made.nnz)
        return made, weights[np.asarray(own, np.int64)].swapaxes(1, 2)

    @classmethod
    def from_torch_bsr(
        cls, tensor: Any, *, shape: Sequence[int] | None = None
    ) -> tuple[Layout, Any]:
        """The layout of a torch BSR tensor, and a copy of its values.

        Blocks may come in any order, and repeated ones add up. `shape` undoes `pad=True`.
        """
        return bsr.from_torch(cls, tensor, shape)

    @classmethod
    def from_scipy_bsr(
        cls, matrix: Any, *, shape: Sequence[int] | None = None
    ) -> tuple[Layout, NDArray[Any]]:
        """The layout of a SciPy BSR array or matrix, and a copy of its values.

        Blocks may come in any order, and repeated ones add up. `shape` undoes `pad=True`.
        """
        return bsr.from_scipy(cls, matrix, shape)

    @property
    def density(self) -> float:
        """The share of blocks that are present."""
        return self.nnz / max(self.grid[0] * self.grid[1], 1)

    @property
    def row_starts(self) -> Indices:
        """Block row `r` holds blocks `row_starts[r]` up to `row_starts[r + 1]`. Read-only."""
        return np.frombuffer(self._row_starts, np.int32)

    @property
    def block_cols(self) -> Indices:
        """Each block's block column. Read-only."""
        return np.frombuffer(self._block_cols, np.int32)

    @property
    def block_rows(self) -> Indices:
        """Each block's block row."""
        return np.repeat(np.arange(self.grid[0], dtype=np.int32), np.diff(self.row_starts))

    def to_mask(self) -> NDArray[np.bool_]:
        """One bool per block, as the constructor takes."""
        mask = np.zeros(self.grid, dtype=bool)
        mask[self.block_rows, self.block_cols] = True
        return mask

    def pack(self, dense: Array) -> Array:
        """The present blocks of an [out, in] matrix, as values with the fastest strides."""
        ops = ops_for(dense)
        matrix = ops.convert(dense, "dense")
        if tuple(matrix.shape) != self.shape:
            raise ValueError(
                f"dense has shape {tuple(matrix.shape)}, but the layout's shape is {self.shape}"
            )
        rows, cols = ops.index(self.block_rows, matrix), ops.index(self.block_cols, matrix)
        return cast(Array, input_major(_as_blocks(matrix, self.block)[rows, cols]))

    def unpack(self, values: Array) -> Array:
        """The [out, in] matrix that has `values` in its present blocks, and zeros elsewhere."""
        ops = ops_for(values)
        blocks = self._checked_values(values)
        (height, width), (block_rows, block_cols) = self.block, self.grid
        dense = ops.zeros((block_rows, height, block_cols, width), blocks)
        dense[ops.index(self.block_rows, blocks), :, ops.index(self.block_cols, blocks)] = blocks
        dense = dense.reshape(block_rows * height, block_cols * width)
        return cast(Array, dense[: self.shape[0], : self.shape[1]])

    def transpose(self, values: Array) -> tuple[Layout, Array]:
        """The layout and values of the transposed matrix."""
        ops = ops_for(values)
        blocks = self._checked_values(values)
        order = np.argsort(self.block_cols, kind="stable")
        layout = Layout.from_indices(
            self.block_cols, self.block_rows, self.shape[::-1], self.block[::-1]
        )
        moved = ops.permute(blocks[ops.index(order, blocks)], (0, 2, 1))
        return layout, cast(Array, input_major(moved))

    def to_torch_bsr(self, values: Any, *, pad: bool = False) -> Any:
        """A torch BSR tensor with a copy of `values`, on their device.

        BSR has only whole blocks; `pad` extends any other shape with zeros.
        """
        return bsr.to_torch(self, self._checked_values(values), pad)

    def to_scipy_bsr(self, values: Any, *, pad: bool = False) -> Any:
        """A `scipy.sparse.bsr_array` with a copy of `values`. Narrow floats become float32.

        BSR has only whole blocks; `pad` extends any other shape with zeros.
        """
        return bsr.to_scipy(self, self._checked_values(values), pad)

    def to_text(self, *, width: int = 64) -> str:
        """A picture for the terminal, of at most `width` characters by `width / 2` lines."""
        return pictures.text(Subject(self, repr(self)), width)

    def save_picture(self, path: PathLike, *, size: int = pictures.DEFAULT_SIZE) -> None:
        """Write a .png or .svg picture whose longer side is `size` pixels."""
        pictures.save(Subject(self, repr(self)), path, size)

    def _repr_png_(self) -> bytes:
        """What a notebook shows."""
        return pictures.png(Subject(self, repr(self)), pictures.DEFAULT_SIZE)

    def _checked_values(self, values: Any) -> Any:
        values = ops_for(values).convert(values, "values")
        if tuple(values.shape) != (self.nnz, *self.block):
            raise ValueError(
                f"values has shape {tuple(values.shape)}, but the layout needs "
                f"{(self.nnz, *self.block)}: [blocks, block rows, block columns]"
            )
        return values

    def _identity(self) -> tuple[Pair, Pair, bytes, bytes]:
        return self.shape, self.block, self._row_starts, self._block_cols

    @property
    def _fingerprint(self) -> int:
        """48 bits that are the same in every process, as `hash` is not."""
        if "fingerprint" not in self._derived:
            digest = hashlib.blake2b(repr((self.shape, self.block)).encode(), digest_size=6)
            digest.update(self.row_starts.astype("<i4").tobytes())
            digest.update(self.block_cols.astype("<i4").tobytes())
            self._derived["fingerprint"] = int.from_bytes(digest.digest())
        return int(self._derived["fingerprint"])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        return self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout.from_compressed, (self.row_starts, self.block_cols, self.shape, self.block)

    def __repr__(self) -> str:
        return (
            f"Layout(shape={self.shape}, block={self.block}, nnz={self.nnz}, "
            f"density={self.density:.3g})"
        )


def _row_starts_of(rows: NDArray[Any], block_rows: int) -> NDArray[Any]:
    return np.concatenate([[0], np.cumsum(np.bincount(rows, minlength=block_rows))])


def _as_blocks(matrix: Any, block: Pair) -> Any:
    """`matrix` as [block row, block column, row, column], with zeros past its edges."""
    ops = ops_for(matrix)
    rows, cols = matrix.shape
    grid = grid_of((rows, cols), block)
    if rows % block[0] or cols % block[1]:
        padded = ops.zeros((grid[0] * block[0], grid[1] * block[1]), matrix)
        padded[:rows, :cols] = matrix
        matrix = padded
    return ops.permute(matrix.reshape(grid[0], block[0], grid[1], block[1]), (0, 2, 1, 3))
