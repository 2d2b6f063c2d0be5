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
    row_starts_of,
)

Array = TypeVar("Array")


class Layout(Frozen):
    """Which blocks of an `[out, in]` matrix are present.

    A layout stores only the blocks' indices. It is immutable, hashable and picklable, and needs no
    PyTorch. The numbers are kept apart, as `values` of shape `[nnz, block rows, block columns]`,
    sorted by block row and then by block column. What they hold past the matrix's edge is ignored.

    A matrix has at most 2^28 elements a side, and 2^31 - 1 blocks present. `bw.patterns` has named
    layouts.

    Args:
        mask: One bool (or 0 or 1) for each block, in two dimensions.
        block: The size of a block, as an int or `(rows, cols)`, from 1 to 128 a side.
        shape: The matrix's `(out, in)`. The default is the mask's shape times the block's, so give
            it when the block does not divide the matrix.

    Attributes:
        shape: The matrix's `(out, in)`.
        block: One block's `(rows, cols)`.
        grid: How many block rows and block columns cover the matrix.
        nnz: The number of present blocks.

    Raises:
        TypeError: `mask` is not numeric, or `block` or `shape` is not made of ints.
        ValueError: `mask` holds other numbers than 0 and 1 or does not fit `shape`, or a size is
            out of range.
    """

    shape: Pair
    block: Pair
    grid: Pair
    nnz: int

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
        self._build(row_starts_of(rows, grid[0]), cols, shape, block)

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
        """Make a layout from sorted BSR indices, which are checked and copied.

        Args:
            row_starts: The number of each block row's first block, and then the number of blocks.
            block_cols: Each block's block column. They must rise within each block row.
            shape: The matrix's `(out, in)`.
            block: The size of a block, as an int or `(rows, cols)`, from 1 to 128 a side.

        Returns:
            The layout.

        Raises:
            TypeError: The indices are not integers.
            ValueError: An index is out of range or out of order.
        """
        layout = cls.__new__(cls)
        layout._build(row_starts, block_cols, as_shape(shape), as_block(block))
        return layout

    @classmethod
    def from_indices(cls, rows: Any, cols: Any, shape: Sequence[int], block: BlockLike) -> Layout:
        """Make a layout from the positions of its blocks, in any order.

        Args:
            rows, cols: Each block's block row and block column. A position given twice counts once.
            shape: The matrix's `(out, in)`.
            block: The size of a block, as an int or `(rows, cols)`, from 1 to 128 a side.

        Returns:
            The layout.

        Raises:
            TypeError: The indices are not integers.
            ValueError: An index is out of range, or `rows` and `cols` differ in length.
        """
        grid = grid_of(as_shape(shape), as_block(block))
        rows = as_indices(to_numpy(rows, "rows"), "rows", grid[0])
        cols = as_indices(to_numpy(cols, "cols"), "cols", grid[1])
        if len(rows) != len(cols):
            raise ValueError(f"rows has {len(rows)} entries but cols has {len(cols)}")
        width = max(grid[1], 1)
        positions = np.sort(rows.astype(np.int64) * width + cols)
        rows, cols = np.divmod(positions[np.diff(positions, prepend=-1) != 0], width)
        return cls.from_compressed(row_starts_of(rows, grid[0]), cols, shape, block)

    @classmethod
    def from_dense(cls, weight: Any, block: BlockLike) -> Layout:
        """Make the layout of the blocks of `weight` that hold anything but zeros.

        Args:
            weight: An `[out, in]` matrix, as a NumPy array or a tensor.
            block: The size of a block, as an int or `(rows, cols)`, from 1 to 128 a side.

        Returns:
            The layout.

        Raises:
            ValueError: `weight` does not have two dimensions.
        """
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
        """Convert the layout and weights of openai/blocksparse's `BlocksparseMatMul`.

        Args:
            layout: Its layout, `[input blocks, output blocks]`, in which nonzero means present.
            weights: Its weights, `[blocks, in, out]`, as a NumPy array or a tensor.
            z_order: Whether the blocks are stored in Z (Morton) order, as they are there by
                default. Otherwise they are sorted by output block, and then by input block.

        Returns:
            The layout, and a copy of the values.

        Raises:
            ValueError: `weights` does not have one block for each that `layout` marks.
        """
        present, weights = to_numpy(layout, "layout"), ops_for(weights).convert(weights, "weights")
        if present.ndim != 2 or weights.ndim != 3 or len(weights) != np.count_nonzero(present):
            raise ValueError(
                f"a layout of shape {present.shape} with {np.count_nonzero(present)} blocks does "
                f"not fit weights of shape {tuple(weights.shape)}, which must be [blocks, in, out]"
            )
        ours = cls(present.T != 0, (weights.shape[2], weights.shape[1]))
        order = _morton_order(ours.block_cols, ours.block_rows) if z_order else range(ours.nnz)
        return ours, weights[np.asarray(order, np.int64)].swapaxes(1, 2)

    @classmethod
    def from_torch_bsr(
        cls, tensor: Any, *, shape: Sequence[int] | None = None
    ) -> tuple[Layout, Any]:
        """Convert a torch BSR tensor to a layout and values.

        The indices may come in any order, and blocks that are given twice add up. A stored block of
        zeros stays present.

        Args:
            tensor: One matrix with the layout `torch.sparse_bsr`.
            shape: The matrix's true `(out, in)`, to undo `pad=True`. It may be smaller than the
                stored shape by less than one block.

        Returns:
            The layout, and a copy of the values, which keeps their device and gradient. PyTorch
                cannot differentiate a BSR tensor with repeated blocks.

        Raises:
            TypeError: It is not in BSR format; convert it with `to_sparse_bsr(blocksize)`.
            ValueError: An index is outside the matrix, the tensor is batched, or `shape` does not
                fit.
        """
        return cls._from_bsr(bsr.from_torch(tensor, shape))

    @classmethod
    def from_scipy_bsr(
        cls, matrix: Any, *, shape: Sequence[int] | None = None
    ) -> tuple[Layout, NDArray[Any]]:
        """Convert a SciPy BSR matrix to a layout and values.

        The indices may come in any order, and blocks that are given twice add up. A stored block of
        zeros stays present.

        Args:
            matrix: A `bsr_array` or a `bsr_matrix`.
            shape: The matrix's true `(out, in)`, to undo `pad=True`. It may be smaller than the
                stored shape by less than one block.

        Returns:
            The layout, and a copy of the values.

        Raises:
            TypeError: It is not in BSR format; convert it with `tobsr(blocksize)`.
            ValueError: An index is outside the matrix, or `shape` does not fit.
        """
        return cls._from_bsr(bsr.from_scipy(matrix, shape))

    @classmethod
    def _from_bsr(cls, parts: bsr.BsrParts) -> tuple[Layout, Any]:
        row_starts, block_cols, values, shape = parts
        return cls.from_compressed(row_starts, block_cols, shape, values.shape[1:]), values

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
        """Give the pattern as the constructor takes it.

        Returns:
            A NumPy array of shape `grid`, with one bool for each block.
        """
        mask = np.zeros(self.grid, dtype=bool)
        mask[self.block_rows, self.block_cols] = True
        return mask

    def pack(self, dense: Array) -> Array:
        """Copy the present blocks out of a dense matrix. For a tensor this is differentiable.

        Args:
            dense: The `[out, in]` matrix, as a NumPy array or a tensor.

        Returns:
            The values, of the same type, with zeros past the matrix's edge. Each block is stored
                column by column, which the kernels read fastest.

        Raises:
            ValueError: `dense` does not have the layout's shape.
        """
        ops = ops_for(dense)
        matrix = ops.convert(dense, "dense")
        if tuple(matrix.shape) != self.shape:
            raise ValueError(
                f"dense has shape {tuple(matrix.shape)}, but the layout's shape is {self.shape}"
            )
        rows, cols = ops.index(self.block_rows, matrix), ops.index(self.block_cols, matrix)
        return cast(Array, input_major(_as_blocks(matrix, self.block)[rows, cols]))

    def unpack(self, values: Array) -> Array:
        """Build the dense matrix from its present blocks. For a tensor this is differentiable.

        Args:
            values: `[nnz, block rows, block columns]`, as a NumPy array or a tensor, with any
                strides.

        Returns:
            The `[out, in]` matrix, of the same type, with zeros where a block is absent.

        Raises:
            ValueError: `values` does not have the shape that the layout needs.
        """
        ops = ops_for(values)
        blocks = self._as_values(values)
        (height, width), (block_rows, block_cols) = self.block, self.grid
        dense = ops.zeros((block_rows, height, block_cols, width), blocks)
        dense[ops.index(self.block_rows, blocks), :, ops.index(self.block_cols, blocks)] = blocks
        dense = dense.reshape(block_rows * height, block_cols * width)
        return cast(Array, dense[: self.shape[0], : self.shape[1]])

    def transpose(self, values: Array) -> tuple[Layout, Array]:
        """Transpose the matrix. For a tensor this is differentiable.

        Args:
            values: `[nnz, block rows, block columns]`, as a NumPy array or a tensor, with any
                strides.

        Returns:
            The layout and the values of the `[in, out]` matrix, whose blocks are transposed too.

        Raises:
            ValueError: `values` does not have the shape that the layout needs.
        """
        ops = ops_for(values)
        blocks = self._as_values(values)
        order = np.argsort(self.block_cols, kind="stable")
        layout = Layout.from_indices(
            self.block_cols, self.block_rows, self.shape[::-1], self.block[::-1]
        )
        moved = ops.permute(blocks[ops.index(order, blocks)], (0, 2, 1))
        return layout, cast(Array, input_major(moved))

    def to_torch_bsr(self, values: Any, *, pad: bool = False) -> Any:
        """Convert the layout and its values to a torch BSR tensor.

        Args:
            values: `[nnz, block rows, block columns]`, as a NumPy array or a tensor, with any
                strides.
            pad: Whether to extend the matrix with zeros to whole blocks, which are all that BSR
                has.

        Returns:
            A `torch.sparse_bsr` tensor with a copy of `values`, which keeps their device and
                gradient.

        Raises:
            ValueError: The block does not divide the shape and `pad` is False, or `values` has the
                wrong shape.
            ImportError: PyTorch is not installed.
        """
        return bsr.to_torch(self._bsr_parts(values), pad)

    def to_scipy_bsr(self, values: Any, *, pad: bool = False) -> Any:
        """Convert the layout and its values to a SciPy BSR array.

        Args:
            values: `[nnz, block rows, block columns]`, as a NumPy array or a tensor, with any
                strides.
            pad: Whether to extend the matrix with zeros to whole blocks, which are all that BSR
                has.

        Returns:
            A `scipy.sparse.bsr_array` with a copy of `values`. Narrower floats become float32.

        Raises:
            ValueError: The block does not divide the shape and `pad` is False, or `values` has the
                wrong shape.
            ImportError: SciPy is not installed.
        """
        return bsr.to_scipy(self._bsr_parts(values), pad)

    def to_text(self, *, width: int = 64) -> str:
        """Draw the layout for the terminal.

        Where there are too many blocks to draw, a patch of them is shaded by its density. A patch
        with any block in it is never blank.

        Args:
            width: The most characters in a line, from 2 to 1024. There are at most half as many
                lines.

        Returns:
            The lines, joined by newlines.
        """
        return pictures.to_text(self._picture(repr(self)), width)

    def save_picture(self, path: PathLike, *, size: int = pictures.DEFAULT_SIZE) -> None:
        """Write a picture of the layout. A notebook shows one without being asked.

        Where blocks outnumber pixels (or 256 a side, in SVG), a patch of them is shaded by its
        density.

        Args:
            path: The file to write, whose name ends in `.png` or `.svg`.
            size: The longer side in pixels, up to 4096.

        Raises:
            ValueError: The name has another ending, or `size` is out of range.
            OSError: The file cannot be written.
        """
        pictures.save(self._picture(repr(self)), path, size)

    def _repr_png_(self) -> bytes:
        """What a notebook shows."""
        return pictures.to_png(self._picture(repr(self)), pictures.DEFAULT_SIZE)

    def _picture(self, title: str, partial: Any = None) -> pictures.BlockPicture:
        indices = self.row_starts, self.block_cols
        return pictures.BlockPicture(self.shape, self.grid, *indices, title, partial)

    def _bsr_parts(self, values: Any) -> bsr.BsrParts:
        return bsr.BsrParts(self.row_starts, self.block_cols, self._as_values(values), self.shape)

    def _as_values(self, values: Any) -> Any:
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


def _morton_order(ins: Indices, outs: Indices) -> NDArray[np.intp]:
    """Each block's place when they are sorted by their coordinates' bits, interleaved."""
    key = np.zeros(len(ins), np.int64)
    for bit in range(int(max(ins.max(initial=0), outs.max(initial=0))).bit_length()):
        key |= ((ins >> bit & 1) + 2 * (outs >> bit & 1)).astype(np.int64) << 2 * bit
    return np.argsort(np.argsort(key))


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
