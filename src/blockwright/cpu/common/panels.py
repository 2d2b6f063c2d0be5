"""Copying activations into the order that a kernel reads, and results back out of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu.common.matrix import ListedRows, Matrix, Rows
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.values import Index, Value, concatenate

_PIECE = 4  # every target transposes 4x4 within 128 bits
GROUP = 8  # rows read at once; more would overflow a cache set when the stride is 4 KiB
_UNROLLED = 16  # columns; for so few, a loop costs as much as the work
_SLACK = 16  # elements after a tile: space for whole-vector stores, and a shift in cache sets


def transpose_pieces(pieces: Sequence[Value]) -> list[Value]:
    """From four elements of each row, four vectors that each hold one element of every row."""
    groups = ceil_div(len(pieces), _PIECE)
    lanes = groups * _PIECE
    filled = [
        pieces[row if row < len(pieces) else row % _PIECE % len(pieces)] for row in range(lanes)
    ]
    a, b, c, d = (concatenate(filled[row::_PIECE]) for row in range(_PIECE))

    def blend(x: Value, y: Value, *picks: int) -> Value:
        within = [pick % _PIECE + pick // _PIECE * lanes for pick in picks]
        return x.shuffle([group * _PIECE + i for group in range(groups) for i in within], y)

    halves = [(blend(a, b, *picks), blend(c, d, *picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [blend(ab, cd, *picks) for ab, cd in halves for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _interleave(rows: list[Value]) -> list[Value]:
    """As many vectors, holding each row's first element, then each one's second, and so on."""
    lanes, half = rows[0].lanes, len(rows) // 2
    zips = [[first + i // 2 + i % 2 * lanes for i in range(lanes)] for first in (0, lanes // 2)]
    for _ in range(half.bit_length()):
        rows = [rows[i].shuffle(picks, rows[half + i]) for i in range(half) for picks in zips]
    return rows


def for_each_column(
    k: Builder, rows: Sequence[Pointer], count: Index, visit: Callable[[Value, Value], None]
) -> None:
    """Call `visit(column, vector)` in order, with the column's element of each row.

    The vector has as many lanes as there are rows, rounded up to four with repeats.
    """
    whole = count // _PIECE * _PIECE

    def transpose_piece(col: Value) -> None:
        for i, vector in enumerate(transpose_pieces([(row + col).load(_PIECE) for row in rows])):
            visit(col + i, vector)

    if isinstance(whole, int) and whole <= _UNROLLED:
        for first in range(0, whole, _PIECE):
            transpose_piece(k.index(first))
    else:
        with k.loop(whole, step=_PIECE, name="transpose") as col:
            transpose_piece(col)
    with k.loop(count, start=whole, name="transpose.tail") as col:
        visit(col, concatenate([row[col] for row in rows]).pad(round_up(len(rows), _PIECE)))


def row_pointers(source: Rows, first: Value, rows: Value, count: int) -> list[Pointer]:
    """`count` rows from `first` on. The last that exists stands in for any after it."""
    if isinstance(source, ListedRows):
        return [source.at((first + row).at_most(rows - 1)) for row in range(count)]
    pointers, stride = [source.at(first.at_most(rows - 1))], first.k.index(source.stride)
    for row in range(1, count):
        pointers.append(pointers[-1] + stride.where(rows - first > row, 0))
    return pointers


def _transpose_lines(
    k: Builder, source: Rows, rows: Value, cols: Index, to: Matrix, height: int
) -> Index:
    """Move whole vectors, in a quarter of the loads. Returns how many columns that covered.

    On Zen 5 it is worth 1 to 2 points of peak, and nothing to the dense product's taller panels.
    """
    lanes = k.target.lanes(to.start.element)
    is_half = 2 * height == lanes and isinstance(to.stride, int) and to.stride == height
    if height not in (lanes, 2 * lanes) and not is_half:
        return 0
    whole, group = cols // lanes * lanes, min(height, lanes)
    with k.loop(height, step=group, name="rows") as first:
        lines = row_pointers(source, first, rows, group)
        with k.loop(whole, step=lanes, name="interleave") as col:
            for i, vector in enumerate(_interleave([(line + col).load(lanes) for line in lines])):
                to.from_(col, first).at(i * lanes // group).store(vector)
    return whole


def transpose(
    k: Builder, source: Rows, rows: Value, cols: Index, to: Matrix, height: int, *, zeros: bool
) -> None:
    """Copy `height` rows of `source`, of which `rows` exist, into the columns of `to`.

    The missing rows become zeros, or else repeats of the last. Up to three elements past the end
    of `to` are overwritten.
    """
    if k.target.waits_for_loads and not zeros:
        done = _transpose_lines(k, source, rows, cols, to, height)
        source, to, cols = source.from_(0, done), to.from_(done), cols - done
    group = height if height <= GROUP else next(n for n in range(GROUP, 0, -1) if height % n == 0)
    with k.loop(height, step=group, name="rows") as first:
        pointers = row_pointers(source, first, rows, group)
        present = k.first_lanes((rows - first).at_least(0), round_up(group, _PIECE))

        def store(col: Value, vector: Value) -> None:
            vector = vector.where(present, 0) if zeros else vector
            # With a single group, the spare lanes fall on a column that is still to be written.
            to.at(col, first).store(vector if group == height else vector.shuffle(range(group)))

        for_each_column(k, pointers, cols, store)


def copy(k: Builder, source: Matrix, rows: Index, cols: Index, to: Matrix, width: int) -> None:
    """Copy `rows` x `cols`, filling each row of `to` up to `width` with zeros."""
    with k.loop(rows, name="copy") as row:
        to.at(row).store(source.at(row).load_first(cols, width))


def clear(k: Builder, start: Pointer, count: Index, lanes: int = 1) -> None:
    """Write `count` zeros, rounded up to whole vectors of `lanes`."""
    with k.loop(count, step=lanes, name="clear") as i:
        (start + i).store(k.constant(0, start.element, lanes))


@dataclass(frozen=True)
class Panel:
    """Activations as [tile][column][row], so that a tile's rows of one column lie together."""

    k: Builder
    start: Pointer
    height: int
    """The rows in a tile."""
    cols: Index
    first_col: Index = 0

    @staticmethod
    def size(height: int, tiles: int, cols: int) -> int:
        return tiles * (cols * height + _SLACK)

    @property
    def tile_stride(self) -> Index:
        return self.cols * self.height + _SLACK

    def tile(self, index: Index) -> Matrix:
        """One tile, with a matrix row for each column, numbered as in the activations."""
        offset = self.tile_stride * index - self.first_col * self.height
        return Matrix(self.start + offset, self.height)

    def tiles_for(self, rows: Value) -> Value:
        return (rows + (self.height - 1)) // self.height

    def fill_tile(
        self, index: Index, source: Matrix, rows: Value, cols: Index, *, zeros: bool = False
    ) -> None:
        """Load a tile from `rows` x `cols` of `source`. Further columns become zeros."""
        tile = self.tile(index).from_(self.first_col)
        transpose(self.k, source, rows, cols, tile, self.height, zeros=zeros)
        self.pad(tile, cols)

    def fill(self, source: Matrix, rows: Value, cols: Index, *, zeros: bool = False) -> None:
        with self.k.loop(self.tiles_for(rows), name="fill") as index:
            first = index * self.height
            self.fill_tile(index, source.from_(first), rows - first, cols, zeros=zeros)

    def fill_from_columns(self, source: Matrix, rows: Value, cols: Value) -> None:
        """Like `fill` with zeros, for a `source` that has a matrix row for each column."""
        with self.k.loop(self.tiles_for(rows), name="fill") as index:
            first, tile = index * self.height, self.tile(index).from_(self.first_col)
            copy(self.k, source.from_(0, first), cols, rows - first, tile, self.height)
            self.pad(tile, cols)

    def pad(self, tile: Matrix, cols: Index) -> None:
        """Clear a tile's columns after its first `cols`."""
        if cols is not self.cols:
            clear(self.k, tile.at(cols), (self.k.index(self.cols) - cols) * self.height)

    def clear(self, rows: Value) -> None:
        lanes = self.k.target.lanes(self.start.element)
        clear(self.k, self.start, self.tiles_for(rows) * self.tile_stride, lanes)

    def drain(
        self,
        to: Matrix,
        rows: Value,
        cols: Value,
        group: int,
        finish: Callable[[Value, Value, Value], Value] = lambda row, col, vector: vector,
    ) -> None:
        """Write `rows` x `cols` to `to`. The panel's width is a multiple of `group`."""
        k = self.k
        with k.loop(self.tiles_for(rows), name="drain") as index:
            first_row, tile = index * self.height, self.tile(index).from_(self.first_col)
            with k.loop(cols, step=group, name="drain.cols") as col:

                def store(row: Value, vector: Value) -> None:
                    row = first_row + row
                    to.at(row, col).store_first(cols - col, finish(row, col, vector))

                columns = [tile.from_(col).at(i) for i in range(group)]
                left = (rows - first_row).at_most(self.height)
                if k.target.waits_for_loads and group == k.target.lanes(self.start.element):
                    whole = left // group * group
                    with k.loop(whole, step=group, name="interleave") as row:
                        lines = [(column + row).load(group) for column in columns]
                        for i, vector in enumerate(_interleave(lines)):
                            store(row + i, vector)
                    rest = [column + whole for column in columns]
                    for_each_column(k, rest, left - whole, lambda i, line: store(whole + i, line))
                else:
                    for_each_column(k, columns, left, store)
