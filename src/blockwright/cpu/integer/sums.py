"""The inner loops of the integer product: a tile of rounded rows times some strips of weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from blockwright.core.integers import ceil_div
from blockwright.cpu.common import pairing
from blockwright.cpu.common.matrix import Matrix, Range
from blockwright.cpu.common.panels import Panel
from blockwright.cpu.common.prefetch import Prefetcher, fetch_stream
from blockwright.cpu.integer.dots import dot_with
from blockwright.cpu.sparse.arguments import SparseContext
from blockwright.cpu.sparse.segments import Column, Segment
from blockwright.cpu.sparse.tiles import ForwardTile
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import f32, i32
from blockwright.jit.values import Value, Variable
from blockwright.weights.int8_dot import WORD


class RoundedTile(NamedTuple):
    words: Matrix
    """As `pack` left them."""
    height: int
    zeros: Pointer
    """int32: each row's zero, negated."""


def pack(tile: ForwardTile, panel: Panel, index: Value, rows: Matrix, count: Value) -> None:
    """Put `count` rows of words into a tile of the panel."""
    panel.fill_tile(index, rows, count, panel.cols)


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
    with k.loop(strips.count, name="strip") as place:
        strip = strips.first + place
        first, end = ctx.bounds(span, strip)
        weights = (ctx.values + first * spec.size).to(i32)
        segment = Segment(words, weights, spec.rows, ctx.block_cols + first, end - first)
        with k.loop(spec.rows, step=tile.width, name="part") as col:
            totals, sink = (
                weight_sums + (strip * spec.rows + col),
                to.from_(0, place * spec.rows + col),
            )
            _multiply(tile, rows, segment.from_output(col), totals, sink, ahead)


def _multiply(
    tile: ForwardTile,
    rows: RoundedTile,
    segment: Segment,
    weight_sums: Pointer,
    to: Matrix,
    ahead: Sequence[Prefetcher],
) -> None:
    k, height = weight_sums.k, rows.height
    k.require_registers(tile.ways(height) * height * tile.vectors + tile.vectors + 1)
    ways = [[list(map(k.variable, row)) for row in _start_sums(tile, rows, weight_sums)]]
    for _ in range(1, tile.ways(height)):
        ways.append([[k.accumulator(i32, tile.lanes) for _ in row] for row in ways[0]])

    def step(columns: Sequence[Column], weights: Matrix) -> None:
        fetch_stream(weights.start, len(columns) * segment.width)
        for prefetcher in ahead:
            prefetcher.fetch(ceil_div(len(columns), tile.vectors))
        for turn, column in enumerate(columns):
            _add(tile, ways[turn % len(ways)], weights.at(turn), column.of(rows.words).to(i32))

    segment.walk(tile.unroll, step, rows.words if tile.fetches_inputs else None)
    exchange = pairing.exchange_pairs if tile.paired else list
    for number in range(tile.vectors):
        by_row = ([way[row][number].get() for way in ways] for row in range(height))
        for row, total in enumerate(exchange([sum(x[1:], x[0]) for x in by_row])):
            to.at(row, number * tile.lanes).store(total)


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
    dots = [dot_with((weights + offset).load_here(lanes)) for offset in offsets]
    for row, sums in enumerate(rows):
        x = (inputs + row).load().splat(lanes)
        for total, dot in zip(sums, dots, strict=True):
            total.set(dot(total.get(), x))
