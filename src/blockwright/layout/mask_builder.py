"""Gathering a mask's blocks a few at a time, into its one canonical table.

A block's *position* numbers it in the order [plane, block row, block column].
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockwright.layout import mask_table
from blockwright.layout.geometry import BlockLike, Ints, grid_of, row_starts_of
from blockwright.layout.mask_table import FULL, Bits, MaskParts, words_in
from blockwright.layout.patterns.nodes import ranges

Bools = NDArray[np.bool_]
Predicate = Callable[[Ints, Ints, Ints], Bools]
"""From [n] planes, [n, queries] and [n, keys], which pairs are allowed: [n, queries, keys]."""

ABSENT = -2
_ELEMENTS_AT_ONCE = 1 << 21


def pack_bits(allowed: Bools) -> Bits:
    """From [..., queries] to [..., words]."""
    packed = np.packbits(np.ascontiguousarray(allowed), axis=-1, bitorder="little")
    words = np.zeros((*packed.shape[:-1], -(-packed.shape[-1] // 4)), np.uint32)
    words.view(np.uint8)[..., : packed.shape[-1]] = packed
    return words


def with_plain_patterns(parts: MaskParts) -> Bits:
    """The bits, then two patterns that `ABSENT` and `FULL` index from the end."""
    plain = np.broadcast_to(np.array([False, True])[:, None, None], (2, *parts.block[::-1]))
    return np.concatenate([parts.bits, pack_bits(plain)])


def concatenate_ranges(starts: Ints, lengths: Ints) -> Ints:
    mask_table.check_block_count(int(lengths.sum()))
    return ranges(starts, lengths)


class MaskBuilder:
    """No position may be added twice."""

    def __init__(self, shape: Sequence[int], block: BlockLike) -> None:
        self.block = mask_table.as_mask_block(block)
        self.shape = mask_table.as_mask_shape(shape, self.block)
        self.grid = grid_of(self.shape[2:], self.block)
        self.planes = self.shape[0] * self.shape[1]
        self._positions: list[Ints] = [np.empty(0, np.int64)]
        self._patterns: list[Ints] = [np.empty(0, np.int64)]
        # The part of a block that lies inside the mask: in the middle, the last row, the last
        # column, and both.
        queries, keys = (
            np.arange(side) < np.array([[side], [(length - 1) % side + 1]])
            for side, length in zip(self.block, self.shape[2:], strict=True)
        )
        inside = pack_bits(keys[:, None, :, None] & queries[None, :, None, :])
        self._inside = inside.reshape(4, *inside.shape[2:])
        self._pattern_numbers = {
            bytes(self._inside[0].nbytes): ABSENT,
            self._inside[0].tobytes(): FULL,
        }

    def position(self, plane: Ints | int, rows: Ints, cols: Ints) -> Ints:
        return (np.asarray(plane, np.int64) * self.grid[0] + rows) * self.grid[1] + cols

    def place(self, positions: Ints) -> tuple[Ints, Ints, Ints]:
        """Each position's plane, block row and block column."""
        rows, cols = np.divmod(positions, max(self.grid[1], 1))
        planes, rows = np.divmod(rows, max(self.grid[0], 1))
        return planes, rows, cols

    def chunks(self, count: int, *, packed: bool = False) -> Iterator[slice]:
        """Runs of blocks few enough to hold as bools, or else as bits."""
        step = _ELEMENTS_AT_ONCE * (4 if packed else 1) // (self.block[0] * self.block[1])
        return (slice(first, min(first + step, count)) for first in range(0, count, step))

    def add_full(self, positions: Ints) -> None:
        self._add(positions, np.full(len(positions), FULL))

    def add_bits(self, positions: Ints, bits: Bits, which: Ints | None = None) -> None:
        """Blocks with these patterns, or with `bits[which]`. They may prove full or absent."""
        _, rows, cols = self.place(positions)
        edges = (rows == self.grid[0] - 1) + 2 * (cols == self.grid[1] - 1)
        if which is None:
            self._add(positions, self._number_patterns(bits.copy(), edges))
            return
        cases, case_of = np.unique(4 * which + edges, return_inverse=True)
        self._add(positions, self._number_patterns(bits[cases // 4], cases % 4)[case_of])

    def add_bools(self, positions: Ints, allowed: Bools) -> None:
        """Blocks given as [n, queries, keys]."""
        full = allowed.all(axis=(1, 2))
        partial = allowed.any(axis=(1, 2)) & ~full
        self.add_full(positions[full])
        self.add_bits(positions[partial], pack_bits(allowed[partial].swapaxes(1, 2)))

    def add_where(self, positions: Ints, allows: Predicate) -> None:
        """Blocks that `allows` decides. It is never asked about a place outside the mask."""
        for chunk in self.chunks(len(positions)):
            planes, *blocks = self.place(positions[chunk])
            queries, keys = (
                np.minimum(index[:, None] * side + np.arange(side), length - 1)
                for index, side, length in zip(blocks, self.block, self.shape[2:], strict=True)
            )
            self.add_bools(positions[chunk], allows(planes, queries, keys))

    def covering(self, plane: Ints | int, queries: Sequence[Any], keys: Sequence[Any]) -> Ints:
        """The positions that meet these rectangles, whose sides are given as (first, end)."""
        (rows, heights), (cols, widths) = (
            (first // side, np.where(end > first, -(-end // side) - first // side, 0))
            for (first, end), side in zip((queries, keys), self.block, strict=True)
        )
        corners = self.position(plane, rows, cols)
        owners = np.repeat(np.arange(len(corners)), heights)
        starts = (
            corners[owners] + concatenate_ranges(np.zeros_like(heights), heights) * self.grid[1]
        )
        return np.unique(concatenate_ranges(starts, widths[owners]))

    def table(self) -> bytes:
        positions, patterns = np.concatenate(self._positions), np.concatenate(self._patterns)
        order = np.argsort(positions, kind="stable")
        rows, cols = np.divmod(positions[order], max(self.grid[1], 1))
        patterns = patterns[order]
        # Numbered by first use, so that equal masks have equal tables.
        used, first_use = np.unique(patterns[patterns != FULL], return_index=True)
        used = used[np.argsort(first_use)]
        renumbered = np.full(len(self._pattern_numbers), FULL)
        renumbered[used] = np.arange(len(used))
        stored = list(self._pattern_numbers)[2:]
        bits = np.frombuffer(b"".join([stored[i] for i in used.tolist()]), np.uint32)
        parts: list[Any] = [
            row_starts_of(rows, self.planes * self.grid[0]),
            cols,
            renumbered[patterns],
            bits.reshape(len(used), self.block[1], words_in(self.block)),
        ]
        return mask_table.join(MaskParts(self.shape, self.block, *parts))

    def _number_patterns(self, bits: Bits, edges: Ints) -> Ints:
        """Each pattern's number, once what lies outside the mask is cleared from `bits`."""
        on_edge = np.flatnonzero(edges)
        inside = self._inside[edges[on_edge]]
        bits[on_edge] &= inside
        bits[on_edge[(bits[on_edge] == inside).all(axis=(1, 2))]] = self._inside[0]
        numbers, size = self._pattern_numbers, self._inside[0].nbytes
        patterns = bits.reshape(-1).view(f"V{size}").tolist()
        return np.array(
            [numbers.setdefault(pattern, len(numbers) - 2) for pattern in patterns], np.int64
        )

    def _add(self, positions: Ints, patterns: Ints) -> None:
        present = patterns != ABSENT
        self._positions.append(positions[present])
        self._patterns.append(patterns[present])
