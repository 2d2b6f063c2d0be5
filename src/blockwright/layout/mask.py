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
from blockwright.layout.frozen import Frozen
from blockwright.layout.geometry import BlockLike, Pair, grid_of
from blockwright.layout.layout import Layout
from blockwright.layout.mask_builder import Bools, MaskBuilder, with_plain_patterns
from blockwright.layout.mask_table import FULL, Parts, Shape
from blockwright.layout.pictures import Subject

_DRAWN_IN_DETAIL = 1 << 20  # elements


class Mask(Frozen):
    """The pairs of query and key that may attend, in blocks. Immutable, hashable and picklable.

    A block is absent, full or partial. A partial block has a bit for each pair, and blocks with
    the same bits share them. Make one with a `from_` method, or take one from `bw.masks`.
    """

    shape: Shape
    """(batch, heads, q_len, kv_len). A batch or heads of 1 is shared by all."""
    block: Pair
    """One block's (queries, keys)."""
    grid: Pair
    """How many block rows and block columns cover one head's mask."""
    nnz: int
    """The number of present blocks, full or partial, over `shape`."""
    blocks_per_head: int
    """The most present blocks that any head has."""

    # Native code reads this unchecked, so it is bytes, which nothing can alter.
    _table: bytes
    _parts: Parts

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
    def _built(cls, builder: MaskBuilder) -> Mask:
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
        """The mask of a FlexAttention function, `mask_mod(b, h, q, kv)`.

        Without `batch` or `heads`, that index is 0 and the mask is shared. `device` is where the
        function's own tensors are.
        """
        shape = 1 if batch is None else batch, 1 if heads is None else heads, q_len, kv_len
        builder = MaskBuilder(shape, block)
        require("torch", extra="torch", purpose="Mask.from_function")
        from blockwright.interop import flex

        flex.add_function(builder, mask_mod, device)
        return cls._built(builder)

    @classmethod
    def from_block_mask(cls, block_mask: Any, *, block: BlockLike | None = None) -> Mask:
        """The mask of a FlexAttention `BlockMask`, by default in its own blocks."""
        require("torch", extra="torch", purpose="Mask.from_block_mask")
        from blockwright.interop import flex

        return cls._built(flex.from_block_mask(block_mask, block))

    @classmethod
    def from_dense(cls, bools: Any, *, block: BlockLike = 64) -> Mask:
        """From [q, kv], [heads, q, kv] or [batch, heads, q, kv]. True means "may attend"."""
        return cls._built(mask_sources.from_dense(bools, block))

    @classmethod
    def from_layout(cls, layout: Layout, *, block: BlockLike | None = None) -> Mask:
        """The mask that allows a [queries, keys] layout's present blocks.

        It keeps the layout's blocks if their sides are 16 or more, and otherwise takes 64.
        """
        return cls._built(mask_sources.from_layout(layout, block))

    @classmethod
    def stack(cls, masks: Sequence[Mask], *, along: Literal["batch", "heads"]) -> Mask:
        """One mask that has these for its successive batch items, or heads."""
        if along not in ("batch", "heads"):
            raise ValueError(f'along must be "batch" or "heads", got {along!r}')
        masks = list(masks)
        if not masks or not all(isinstance(mask, Mask) for mask in masks):
            raise TypeError("masks must be a list of at least one Mask")
        return cls._built(mask_sources.stacked([mask._parts for mask in masks], along == "heads"))

    def __and__(self, other: Mask) -> Mask:
        if not isinstance(other, Mask):
            return NotImplemented
        return self._built(mask_sources.combined(self._parts, other._parts, np.bitwise_and))

    def __or__(self, other: Mask) -> Mask:
        if not isinstance(other, Mask):
            return NotImplemented
        return self._built(mask_sources.combined(self._parts, other._parts, np.bitwise_or))

    @property
    def density(self) -> float:
        """The share of blocks that are present. Attention's cost follows it."""
        return self.nnz / max(self.shape[0] * self.shape[1] * self.grid[0] * self.grid[1], 1)

    @property
    def partial_blocks(self) -> int:
        return int(np.count_nonzero(self._parts.patterns != FULL))

    @property
    def nbytes(self) -> int:
        return len(self._table)

    def layout(self, *, batch: int = 0, head: int = 0) -> Layout:
        """One head's present blocks, full or partial, in the order that its scores have."""
        starts = self._row_starts(batch, head)
        cols = self._parts.block_cols[starts[0] : starts[-1]]
        return Layout.from_compressed(starts - starts[0], cols, self.shape[2:], self.block)

    def to_dense(self) -> Bools:
        """The whole mask as a NumPy array of `shape`."""
        dense = np.empty(self.shape, bool)
        for batch, head in np.ndindex(self.shape[:2]):
            dense[batch, head] = self._dense_head(batch, head)
        return dense

    def to_text(self, *, width: int = 64, batch: int = 0, head: int = 0) -> str:
        """One head's picture for the terminal, of at most `width` characters a line."""
        return pictures.text(self._subject(batch, head), width)

    def save_picture(
        self, path: PathLike, *, size: int = pictures.DEFAULT_SIZE, batch: int = 0, head: int = 0
    ) -> None:
        """Write one head's .png or .svg picture, whose longer side is `size` pixels."""
        pictures.save(self._subject(batch, head), path, size)

    def _repr_png_(self) -> bytes:
        """What a notebook shows."""
        return pictures.png(self._subject(0, 0), pictures.DEFAULT_SIZE)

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
            own = self.layout(batch=batch, head=head)
            positions = builder.position(
                plane, own.block_rows.astype(np.int64), own.block_cols.astype(np.int64)
            )
            builder.add_bits(positions, bits, self._patterns(batch, head))
        return self._built(builder)

    def _dense_head(self, batch: int, head: int) -> Bools:
        bits = with_plain_patterns(self._parts)[self._patterns(batch, head)].view(np.uint8)
        blocks = np.unpackbits(bits, axis=-1, count=self.block[0], bitorder="little")
        return self.layout(batch=batch, head=head).unpack(blocks.view(bool).mT)

    def _subject(self, batch: int, head: int) -> Subject:
        if self.shape[2] * self.shape[3] <= _DRAWN_IN_DETAIL:
            return Subject(Layout(self._dense_head(batch, head), 1), repr(self))
        partial = self._patterns(batch, head) != FULL
        return Subject(self.layout(batch=batch, head=head), repr(self), partial)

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
