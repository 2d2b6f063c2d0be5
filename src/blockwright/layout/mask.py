"""Which keys each query may attend to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, Literal

import numpy as np

from blockwright.core.arguments import as_int
from blockwright.core.extras import require
from blockwright.core.files import PathLike
from blockwright.layout import mask_sources, mask_table, pictures
from blockwright.layout.arrays import torch_ops
from blockwright.layout.frozen import Frozen
from blockwright.layout.geometry import BlockLike, Pair, grid_of
from blockwright.layout.layout import Layout
from blockwright.layout.mask_builder import Bools, MaskBuilder, with_plain_patterns
from blockwright.layout.mask_table import FULL, MaskParts, Shape

_DRAWN_IN_DETAIL = 1 << 20  # elements


class Mask(Frozen):
    """Which keys each query may attend to, in blocks.

    A block is absent, full or partial. Attention skips the absent ones, so its cost follows
    `density`. A partial block has a bit for each pair, and blocks with the same bits share them.

    Take a mask from `bw.masks`, or make one with a `from_` method; calling `Mask()` raises
    `TypeError`. It is immutable, hashable and picklable, and needs no PyTorch. Make it once and use
    it often.

    `a & b` and `a | b` combine masks that have the same lengths and block. A batch or heads of 1 is
    shared, and broadcasts. The limits are 2^24 tokens and 2^28 present blocks.

    Attributes:
        shape: `(batch, heads, q_len, kv_len)`.
        block: One block's `(queries, keys)`.
        grid: How many block rows and block columns cover one head's mask.
        nnz: The number of present blocks, full or partial, over all of `shape`.
        blocks_per_head: The most present blocks that any head has.
    """

    shape: Shape
    block: Pair
    grid: Pair
    nnz: int
    blocks_per_head: int

    # Native code reads this unchecked, so it is bytes, which nothing can alter.
    _table: bytes
    _parts: MaskParts

    def __init__(self, *arguments: object, **options: object) -> None:
        raise TypeError(
            "make a Mask with Mask.from_function, from_dense, from_layout or from_block_mask, "
            "or take one from bw.masks"
        )

    @classmethod
    def _from_table(cls, table: bytes) -> Mask:
        mask, parts = cls.__new__(cls), mask_table.split(table)
        grid = grid_of(parts.shape[2:], parts.block)
        mask._freeze(
            shape=parts.shape,
            block=parts.block,
            grid=grid,
            nnz=len(parts.block_cols),
            blocks_per_head=int(np.diff(parts.row_starts[:: max(grid[0], 1)]).max(initial=0)),
            _table=table,
            _parts=parts,
        )
        return mask

    @classmethod
    def _from_builder(cls, builder: MaskBuilder) -> Mask:
        return cls._from_table(builder.table())

    @classmethod
    def from_function(
        cls,
        mask_mod: Callable[..., Any],
        q_len: int,
        kv_len: int,
        *,
        batch: int | None = None,
        heads: int | None = None,
        block: BlockLike = 64,
        device: Any = "cpu",
    ) -> Mask:
        """Make the mask of a FlexAttention function, which needs no change.

        This needs PyTorch. It takes time for every pair of query and key, though it holds only two
        million at once.

        Args:
            mask_mod: A function of the indices `(b, h, q, kv)` that returns True where `q` may see
                `kv`.
            q_len, kv_len: The numbers of queries and keys.
            batch, heads: The numbers of batch items and heads. With None, the function gets 0 for
                that index, and all share the mask.
            block: The size of a block, as an int or `(queries, keys)`, from 16 to 128 a side.
            device: Where the tensors that the function reads are.

        Returns:
            The mask.

        Raises:
            TypeError: `mask_mod` is not callable, or does not return one boolean.
            ValueError: A size is out of range.
        """
        shape = 1 if batch is None else batch, 1 if heads is None else heads, q_len, kv_len
        builder = MaskBuilder(shape, block)
        require("torch", extra="torch", purpose="Mask.from_function")
        allows = torch_ops().wrap_mask_mod(mask_mod, builder.shape[1], device)
        for chunk in builder.chunks(builder.planes * builder.grid[0] * builder.grid[1]):
            builder.add_where(np.arange(chunk.start, chunk.stop), allows)
        return cls._from_builder(builder)

    @classmethod
    def from_block_mask(cls, block_mask: Any, *, block: BlockLike | None = None) -> Mask:
        """Convert a FlexAttention `BlockMask`.

        Args:
            block_mask: The `BlockMask`.
            block: As for `from_function`. By default each side is kept if it is from 16 to 128, and
                is otherwise 128.

        Returns:
            The mask.

        Raises:
            TypeError: `block_mask` is not a `BlockMask`.
        """
        require("torch", extra="torch", purpose="Mask.from_block_mask")
        return cls._from_builder(mask_sources.from_block_mask(block_mask, block))

    @classmethod
    def from_dense(cls, bools: Any, *, block: BlockLike = 64) -> Mask:
        """Make a mask from booleans, in which True means "may attend".

        Args:
            bools: An array or a tensor of shape `[q, kv]`, `[heads, q, kv]` or `[batch, heads, q,
                kv]`.
            block: The size of a block, as an int or `(queries, keys)`, from 16 to 128 a side.

        Returns:
            The mask.

        Raises:
            TypeError: `bools` is not boolean. For an additive mask of 0 and `-inf`, pass `mask ==
                0`.
            ValueError: It has fewer than two dimensions or more than four.
        """
        return cls._from_builder(mask_sources.from_dense(bools, block))

    @classmethod
    def from_layout(cls, layout: Layout, *, block: BlockLike | None = None) -> Mask:
        """Make the mask that allows a layout's present blocks.

        Args:
            layout: A `Layout` of shape `[queries, keys]`.
            block: As for `from_function`. By default it is the layout's if both its sides are 16 or
                more, and otherwise 64.

        Returns:
            The mask.

        Raises:
            TypeError: `layout` is not a `Layout`.
        """
        return cls._from_builder(mask_sources.from_layout(layout, block))

    @classmethod
    def stack(cls, masks: Sequence[Mask], *, along: Literal["batch", "heads"]) -> Mask:
        """Join masks, so that each serves the next batch items or the next heads.

        Args:
            masks: At least one mask. All have the same lengths and block.
            along: `"batch"` or `"heads"`. The other of the two broadcasts.

        Returns:
            The mask.

        Raises:
            TypeError: `masks` is empty, or holds something else.
            ValueError: Their shapes or blocks do not go together, or `along` is neither.
        """
        if along not in ("batch", "heads"):
            raise ValueError(f'along must be "batch" or "heads", got {along!r}')
        masks = list(masks)
        if not masks or not all(isinstance(mask, Mask) for mask in masks):
            raise TypeError("masks must be a list of at least one Mask")
        return cls._from_builder(
            mask_sources.stack([mask._parts for mask in masks], along == "heads")
        )

    def __and__(self, other: Mask) -> Mask:
        if not isinstance(other, Mask):
            return NotImplemented
        return self._from_builder(mask_sources.combine(self._parts, other._parts, np.bitwise_and))

    def __or__(self, other: Mask) -> Mask:
        if not isinstance(other, Mask):
            return NotImplemented
        return self._from_builder(mask_sources.combine(self._parts, other._parts, np.bitwise_or))

    @property
    def density(self) -> float:
        """The share of blocks that are present. Attention's cost follows it."""
        return self.nnz / max(self.shape[0] * self.shape[1] * self.grid[0] * self.grid[1], 1)

    @property
    def partial_blocks(self) -> int:
        """How many of the present blocks are partial."""
        return int(np.count_nonzero(self._parts.patterns != FULL))

    @property
    def nbytes(self) -> int:
        """The bytes that the mask takes."""
        return len(self._table)

    def layout(self, *, batch: int = 0, head: int = 0) -> Layout:
        """Give one head's present blocks, full or partial, in the order that its scores have.

        Args:
            batch, head: Which batch item and head. Where the mask is shared, any index will do.

        Returns:
            A `Layout` of shape `[queries, keys]`.

        Raises:
            ValueError: An index is out of range.
        """
        starts = self._row_starts(batch, head)
        cols = self._parts.block_cols[starts[0] : starts[-1]]
        return Layout.from_compressed(starts - starts[0], cols, self.shape[2:], self.block)

    def to_dense(self) -> Bools:
        """Give the whole mask as booleans.

        Returns:
            A NumPy array of `shape`, in which True means "may attend".
        """
        dense = np.empty(self.shape, bool)
        for batch, head in np.ndindex(self.shape[:2]):
            dense[batch, head] = self._dense_head(batch, head)
        return dense

    def to_text(self, *, width: int = 64, batch: int = 0, head: int = 0) -> str:
        """Draw one head's mask for the terminal.

        Past 2^20 pairs of query and key, a partial block is drawn as half full.

        Args:
            width: The most characters in a line, from 2 to 1024.
            batch, head: Which batch item and head. Where the mask is shared, any index will do.

        Returns:
            The lines, joined by newlines.
        """
        return pictures.to_text(self._picture(batch, head), width)

    def save_picture(
        self, path: PathLike, *, size: int = pictures.DEFAULT_SIZE, batch: int = 0, head: int = 0
    ) -> None:
        """Write a picture of one head's mask. A notebook shows the first without being asked.

        Args:
            path: The file to write, whose name ends in `.png` or `.svg`.
            size: The longer side in pixels, up to 4096.
            batch, head: Which batch item and head. Where the mask is shared, any index will do.

        Raises:
            ValueError: The name has another ending, or `size` or an index is out of range.
            OSError: The file cannot be written.
        """
        pictures.save(self._picture(batch, head), path, size)

    def _repr_png_(self) -> bytes:
        """What a notebook shows."""
        return pictures.to_png(self._picture(0, 0), pictures.DEFAULT_SIZE)

    def _row_starts(self, batch: int, head: int) -> Any:
        batch, head = (
            as_int(index, name, 0, None if size == 1 else size - 1) % size
            for index, name, size in zip((batch, head), ("batch", "head"), self.shape, strict=False)
        )
        first = (batch * self.shape[1] + head) * self.grid[0]
        return self._parts.row_starts[first : first + self.grid[0] + 1]

    def _patterns(self, batch: int, head: int) -> Any:
        starts = self._row_starts(batch, head)
        return self._parts.patterns[starts[0] : starts[-1]]

    def _select_heads(self, heads: Sequence[int]) -> Mask:
        builder = MaskBuilder((self.shape[0], len(heads), *self.shape[2:]), self.block)
        bits = with_plain_patterns(self._parts)
        for plane, (batch, head) in enumerate(product(range(self.shape[0]), heads)):
            layout = self.layout(batch=batch, head=head)
            rows, cols = layout.block_rows.astype(np.int64), layout.block_cols.astype(np.int64)
            builder.add_bits(builder.position(plane, rows, cols), bits, self._patterns(batch, head))
        return self._from_builder(builder)

    def _dense_blocks(self, patterns: Any) -> Bools:
        """[block, query, key]"""
        bits = with_plain_patterns(self._parts)[patterns].view(np.uint8)
        return np.unpackbits(bits, axis=-1, count=self.block[0], bitorder="little").view(bool).mT

    def _dense_head(self, batch: int, head: int) -> Bools:
        blocks = self._dense_blocks(self._patterns(batch, head))
        return self.layout(batch=batch, head=head).unpack(blocks)

    def _picture(self, batch: int, head: int) -> pictures.BlockPicture:
        if self.shape[2] * self.shape[3] <= _DRAWN_IN_DETAIL:
            return Layout(self._dense_head(batch, head), 1)._picture(repr(self))
        partial = self._patterns(batch, head) != FULL
        return self.layout(batch=batch, head=head)._picture(repr(self), partial)

    def __eq__(self, other: object) -> bool:
        return self._table == other._table if isinstance(other, Mask) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._table)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mask._from_table, (self._table,)

    def __repr__(self) -> str:
        return (
            f"Mask(shape={self.shape}, block={self.block}, nnz={self.nnz}, "
            f"partial_blocks={self.partial_blocks}, density={self.density:.3g})"
        )
