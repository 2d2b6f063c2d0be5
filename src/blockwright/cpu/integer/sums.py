"""The inner loops of the integer product: a tile of rounded rows times some strips of weights."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from blockwright.core.integers import ceil_div
from blockwright.cpu.common import pairing, tile_registers
from blockwright.cpu.common.dtypes import NAMES
from blockwright.cpu.common.matrix import Matrix, Range
from blockwright.cpu.common.panels import Panel, row_pointers
from blockwright.cpu.common.prefetch import Prefetcher, fetch_stream
from blockwright.cpu.integer import nibbles
from blockwright.cpu.integer.dots import dot_with, smmla
from blockwright.cpu.integer.tiles import MatrixTile
from blockwright.cpu.sparse.arguments import SparseContext, SparseSpec
from blockwright.cpu.sparse.segments import Column, Segment
from blockwright.cpu.sparse.tiles import ForwardTile
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import f32, i32, u8
from blockwright.jit.values import Value, Variable, concatenate
from blockwright.weights.int8_dot import WORD
from blockwright.weights.table import stored_format

LONE_STREAM_BYTES_AHEAD = 6144
"""Where nothing else fetches the weights. On Zen 5, 3,072 decodes 4% slower."""


class RoundedTile(NamedTuple):
    words: Matrix
    """As `pack` left them."""
    height: int
    zeros: Pointer
    """int32: each row's zero, negated."""


def block_bytes(spec: SparseSpec) -> int:
    row = stored_format(NAMES[spec.stored], "int8")
    return math.prod(row.packed_shape((1, spec.cols, spec.rows)))


def prepared(k: Builder, tile: ForwardTile) -> AbstractContextManager[None]:
    """The context of all a task's calls of `add_up`."""
    if isinstance(tile, MatrixTile) and tile.instruction == "tdpbusd":
        return tile_registers.configured(k, tile.depth)
    return nullcontext()


def pack(tile: ForwardTile, panel: Panel, index: Value, rows: Matrix, count: Value) -> None:
    """Put `count` rows of words into a tile of the panel."""
    if not isinstance(tile, MatrixTile) or tile.depth == 1:
        panel.fill_tile(index, rows, count, panel.cols)
        return
    # As [step][row][word], so that each operand of the instruction lies together.
    k, to, depth = panel.k, panel.tile(index), tile.depth
    group = max(tile.lanes // depth, 1)
    with k.loop(count, step=group, name="rows") as first:
        lines = row_pointers(rows, first, count, group)
        with k.loop(panel.cols, step=depth, name="pack") as col:
            words = concatenate([(line + col).load(depth) for line in lines])
            to.at(col, first * depth).store(words)


def add_up(
    ctx: SparseContext,
    tile: ForwardTile,
    rows: RoundedTile,
    span: Range,
    strips: Range,
    weight_sums: Pointer,
    to: Matrix,
    ahead: Sequence[Prefetcher],
) -> None:
    """Store the strips' exact sums side by side. Each of `ahead` is called once for each vector."""
    k, spec = ctx.k, ctx.spec
    words = replace(spec, cols=spec.cols // WORD)
    multiply = _MULTIPLIERS[tile.instruction] if isinstance(tile, MatrixTile) else _multiply
    with k.loop(strips.count, name="strip") as place:
        strip = strips.first + place
        first, end = ctx.bounds(span, strip)
        weights = (ctx.values + first * block_bytes(spec)).to(i32)
        stride = block_bytes(spec) // spec.cols
        segment = Segment(words, weights, stride, ctx.block_cols + first, end - first)
        with k.loop(spec.rows, step=tile.width, name="part") as col:
            totals, sink = (
                weight_sums + (strip * spec.rows + col),
                to.from_(0, place * spec.rows + col),
            )
            options = {"first_output": col} if spec.stored is u8 else {}
            multiply(tile, rows, segment.from_output(col), totals, sink, ahead, **options)


def _multiply(
    tile: ForwardTile,
    rows: RoundedTile,
    segment: Segment,
    weight_sums: Pointer,
    to: Matrix,
    ahead: Sequence[Prefetcher],
    first_output: Value | None = None,
) -> None:
    """Weights are nibbles if it is given the tile's `first_output` in their strip."""
    k, height = weight_sums.k, rows.height
    k.require_registers(tile.ways(height) * height * tile.vectors + tile.vectors + 1)
    ways = [[list(map(k.variable, row)) for row in _start_sums(tile, rows, weight_sums)]]
    for _ in range(1, tile.ways(height)):
        ways.append([[k.accumulator(i32, tile.lanes) for _ in row] for row in ways[0]])

    def step(columns: Sequence[Column], weights: Matrix) -> None:
        _fetch(tile, weights, len(columns), ahead)
        for turn, column in enumerate(columns):
            _add(tile, ways[turn % len(ways)], weights.at(turn), column.of(rows.words).to(i32))

    def step_in_nibbles(columns: Sequence[Column], weights: Matrix) -> None:
        assert first_output is not None
        if len(columns) == tile.unroll:  # a strip has only whole groups
            _fetch(tile, weights, len(columns), ahead)
            words = nibbles.read_group(tile, weights.start, segment.spec.rows, first_output)
            for turn, (column, word) in enumerate(zip(columns, words, strict=True)):
                _add_vectors(ways[turn % len(ways)], word, column.of(rows.words).to(i32))

    fetched = rows.words if tile.fetches_inputs else None
    segment.walk(tile.unroll, step if first_output is None else step_in_nibbles, fetched)
    exchange = pairing.exchange_pairs if tile.paired else list
    for number in range(tile.vectors):
        by_row = ([way[row][number].get() for way in ways] for row in range(height))
        for row, total in enumerate(exchange([sum(x[1:], x[0]) for x in by_row])):
            to.at(row, number * tile.lanes).store(total)


def _multiply_squares(
    tile: MatrixTile,
    rows: RoundedTile,
    segment: Segment,
    weight_sums: Pointer,
    to: Matrix,
    ahead: Sequence[Prefetcher],
) -> None:
    """With `smmla`, whose sums are each two rows by two outputs."""
    k, lanes, offsets = weight_sums.k, tile.lanes, range(0, tile.width, tile.lanes)
    k.require_registers((rows.height + 2) * tile.vectors + 3)
    start = _start_sums(tile, rows, weight_sums)
    squares = [
        [k.variable(square) for both in zip(a, b, strict=True) for square in _swap_halves(*both)]
        for a, b in zip(start[::2], start[1::2], strict=True)
    ]

    def step(columns: Sequence[Column], weights: Matrix) -> None:
        _fetch(tile, weights, len(columns), ahead)
        words = [weights.at(turn) for turn in range(len(columns))]
        outputs = [half for i in offsets for half in _zip([word + i for word in words], lanes)]
        inputs = [column.of(rows.words).to(i32) for column in columns]
        for row in range(0, rows.height, lanes):
            if tile.depth == 1:
                pairs = _zip([word + row for word in inputs], lanes)
            else:
                pairs = [(inputs[0] + (2 * row + i)).load_here(lanes) for i in (0, lanes)]
            for sums, pair in zip(squares[row // 2 :], pairs, strict=False):
                for total, output in zip(sums, outputs, strict=True):
                    total.set(smmla(total.get(), pair, output))

    segment.walk(tile.unroll, step)
    for pair, sums in enumerate(squares):
        for offset, left, right in zip(offsets, sums[::2], sums[1::2], strict=True):
            for row, total in enumerate(_swap_halves(left.get(), right.get()), 2 * pair):
                to.at(row, offset).store(total)


def _zip(words: Sequence[Pointer], lanes: int) -> list[Value]:
    """Two vectors in which each lane of the first word is followed by the second's, or by zero."""
    first = words[0].load_here(lanes)
    second = words[1].load_here(lanes) if len(words) > 1 else 0
    return [first.shuffle(picks, second) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]


def _swap_halves(a: Value, b: Value) -> list[Value]:
    """From two rows of four sums to two squares, and back again."""
    return [a.shuffle(picks, b) for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _multiply_tiles(
    tile: MatrixTile,
    rows: RoundedTile,
    segment: Segment,
    weight_sums: Pointer,
    to: Matrix,
    ahead: Sequence[Prefetcher],
) -> None:
    """In AMX's registers, which are filled only from memory."""
    k, totals = weight_sums.k, weight_sums.load(tile.width)
    with k.loop(rows.height, name="start") as row:
        to.at(row).store(totals * (rows.zeros + row).load())
    sums = tile_registers.TileSums(k, tile.instruction, rows.height, tile.width)
    sums.load(to)

    def step(columns: Sequence[Column], weights: Matrix) -> None:
        sums.add(Matrix(columns[0].of(rows.words), tile.depth), weights)
        _fetch(tile, weights, len(columns), ahead)

    segment.walk(tile.unroll, step)
    sums.store(to)


_MULTIPLIERS: dict[str, Callable[..., None]] = {
    "smmla": _multiply_squares,
    "tdpbusd": _multiply_tiles,
}


def _fetch(tile: ForwardTile, weights: Matrix, words: int, ahead: Sequence[Prefetcher]) -> None:
    """The prefetches of a step of so many words."""
    assert isinstance(weights.stride, int)
    distance = {} if ahead else {"bytes_ahead": LONE_STREAM_BYTES_AHEAD}
    fetch_stream(weights.start, words * weights.stride, **distance)
    for prefetcher in ahead:
        prefetcher.fetch(ceil_div(words, tile.vectors))


def _start_sums(tile: ForwardTile, rows: RoundedTile, totals: Pointer) -> list[list[Value]]:
    """Minus each row's zero times each output's sum of weights, by row and vector."""
    lanes, offsets = tile.lanes, range(0, tile.width, tile.lanes)
    if tile.paired:
        halves = [*zip(*(pairing.load_doubled(totals + i, lanes) for i in offsets), strict=True)]
        pairs = (pairing.broadcast_pair(rows.zeros + i, lanes) for i in range(0, rows.height, 2))
        return [[pair * vector for vector in half] for pair in pairs for half in halves]
    vectors = [(totals + offset).load(lanes) for offset in offsets]
    zeros = ((rows.zeros + row).load() for row in range(rows.height))
    return [[vector * zero for vector in vectors] for zero in zeros]


def _add(tile: ForwardTile, rows: list[list[Variable]], weights: Pointer, inputs: Pointer) -> None:
    """Add the products of one word of each row."""
    lanes, offsets = tile.lanes, range(0, tile.width, tile.lanes)
    if tile.paired:
        # As floats, which x86 doubles as it loads them.
        doubled = [pairing.load_doubled((weights + i).to(f32), lanes) for i in offsets]
        halves = [
            [dot_with(v.cast("bitcast", i32)) for v in half] for half in zip(*doubled, strict=True)
        ]
        for row in range(0, len(rows), 2):
            pair = pairing.broadcast_pair(inputs + row, lanes)
            for sums, dots in zip(rows[row : row + 2], halves, strict=True):
                for total, dot in zip(sums, dots, strict=True):
                    total.set(dot(total.get(), pair))
        return
    _add_vectors(rows, [(weights + offset).load_here(lanes) for offset in offsets], inputs)


def _add_vectors(rows: list[list[Variable]], weights: list[Value], inputs: Pointer) -> None:
    dots = list(map(dot_with, weights))
    for row, sums in enumerate(rows):
        x = (inputs + row).load().splat(weights[0].lanes)
        for total, dot in zip(sums, dots, strict=True):
            total.set(dot(total.get(), x))
