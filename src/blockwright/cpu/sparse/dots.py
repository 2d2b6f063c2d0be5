"""The forward product on dot products of bfloat16, which take two columns of a segment at once.

The weights stay as they are stored, and are paired as they load. Blocks of even width always pair
the same inputs, so the panel is paired once. For other blocks, each step gathers its own pair.
"""

from collections.abc import Sequence
from dataclasses import replace

from blockwright.cpu.common import bfloat16
from blockwright.cpu.common.bfloat16 import PAIR
from blockwright.cpu.common.matrix import Matrix
from blockwright.cpu.common.microkernel import TileSums
from blockwright.cpu.common.panels import Panel
from blockwright.cpu.sparse.arguments import SparseSpec
from blockwright.cpu.sparse.segments import Column
from blockwright.cpu.sparse.tiles import ForwardTile, forward_tile
from blockwright.jit.pointers import CACHE_LINE, Pointer
from blockwright.jit.scalars import f32, i32, i64
from blockwright.jit.target import Target
from blockwright.jit.values import Value

GATHERED = 64
"""The elements of scratch for one gathered pair, with room to align it."""


def gathers(spec: SparseSpec) -> bool:
    return spec.cols % PAIR > 0


def choose_tile(target: Target, spec: SparseSpec, rows: int) -> ForwardTile:
    """Which columns share a word depends on the unrolling, so that is fixed."""
    tile = forward_tile(target, f32, (spec.rows, spec.cols), rows, stored=spec.stored)
    unroll = PAIR if gathers(spec) else 2 * PAIR
    return replace(tile, unroll=unroll, paired=False, fetches_inputs=False, in_order=True)


def pair_columns(spec: SparseSpec, panel: Panel, index: Value) -> None:
    """Make a filled tile ready for `PairedInputs`."""
    if not gathers(spec):
        bfloat16.pair_rows(panel.tile(index).from_(panel.first_col), panel.cols)


class PairedInputs:
    """One tile of a panel. `scratch` has `GATHERED` elements."""

    def __init__(self, spec: SparseSpec, panel: Panel, index: Value, scratch: Pointer) -> None:
        self._gathers, self._columns = gathers(spec), panel.tile(index)
        self._height, self._lanes = panel.height, panel.k.target.lanes(f32)
        first = self._columns.at(panel.first_col)
        self._words = (first + (0 - panel.k.index(panel.first_col) // PAIR * panel.height)).to(i32)
        aligned = scratch.address.cast("ptrtoint", i64) + (CACHE_LINE - 1) & -CACHE_LINE
        # Two names for one place. If LLVM saw that, it would shuffle in place of each broadcast.
        self._gathered, self._read_back = Pointer(aligned, i32), Pointer(aligned.freeze(), i32)

    def add_products(self, sums: TileSums, columns: Sequence[Column], weights: Matrix) -> None:
        for first in range(0, len(columns), PAIR):
            self._add_pair(sums, columns[first : first + PAIR], weights.from_(first))

    def _add_pair(self, sums: TileSums, columns: Sequence[Column], weights: Matrix) -> None:
        words = self._gather(columns, sums.height) if self._gathers else self._locate(columns[0])
        sums.add_loaded(
            0,
            lambda out: bfloat16.load_words(weights.from_(0, out), len(columns), self._lanes),
            lambda row: (words + row).load(),
        )

    def _locate(self, column: Column) -> Pointer:
        words = Matrix(self._words, self._height)
        return words.from_(column.base // PAIR).at(column.offset // PAIR)

    def _gather(self, columns: Sequence[Column], height: int) -> Pointer:
        for row in range(0, height, self._lanes):
            first, *others = (
                (column.of(self._columns) + row).load(self._lanes) for column in columns
            )
            (self._gathered + row).store(bfloat16.pair(first, *others or [first.like(0)]))
        return self._read_back
