"""softmax(Q K.T) V with both products in bytes, where every query sees every key.

The tensors are q, k, v and the output. A task is one of `parts` of the queries of `share` heads.

Each feature of the keys, and of the values, is rounded about the middle of its own range. The keys'
middles shift all of a query's scores alike, which a softmax ignores, and their steps move into the
queries. Each query then has a step of its own. The weights are rounded against the largest in each
block of keys: against the largest of all, a long tail of small ones would be lost.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np

from blockwright.core.integers import round_up
from blockwright.cpu.attention.arguments import AttentionContext, AttentionSpec, Head, padded_size
from blockwright.cpu.attention.block_row import OUT, K, Q, V
from blockwright.cpu.attention.tiles import AttentionTile
from blockwright.cpu.common import panels
from blockwright.cpu.common.exponential import exp
from blockwright.cpu.common.matrix import Matrix
from blockwright.cpu.common.panels import Panel
from blockwright.cpu.common.prefetch import fetch_row
from blockwright.cpu.integer.dots import dot_with, input_offset
from blockwright.cpu.integer.quantising import ROUNDER, ROUNDER_BITS
from blockwright.jit.builder import Builder
from blockwright.jit.call import Field
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import f32, i8, i32
from blockwright.jit.values import Value, Variable
from blockwright.weights.int8_dot import WORD

_BLOCK = 64  # keys
_LEVELS = 127
_TOP_WEIGHT = 254
_LEAST_RANGE = 2.0**-100
_BYTE_ROUNDER = 2.0**23  # added to this, a number from 0 to 255 is rounded, and is the low byte
_FLIP_SIGNS = 0x80808080 - (1 << 32)
_MAX_HEAD_SIZE = 128  # so that a score, of at most 255 x 127 for each feature, stays below 2^22
_REACH = 8.0  # a weight whose score is this far below the largest rounds to zero


def takes_sizes(head_dim: int, value_size: int) -> bool:
    return head_dim <= _MAX_HEAD_SIZE and head_dim % WORD == 0 and value_size % panels.GROUP == 0


@functools.cache
def _weight_fit() -> tuple[float, float, float]:
    """(a, b, c) such that ((a x + b)^2 + c)^8 is 254 e^x to within 0.4, for x up to 0."""
    x = np.linspace(-_REACH, 0, 400)
    root = (_TOP_WEIGHT * np.exp(x)) ** (1 / 8)
    square, linear, constant = np.polyfit(x, root, 2, w=root**8)
    a = math.sqrt(square)
    return a, linear / (2 * a), constant - linear**2 / (4 * square)


def _pack_bytes(rounded: Sequence[Value]) -> Value:
    """A word from four numbers that `_BYTE_ROUNDER` has been added to."""
    a, b, c, d = (number.cast("bitcast", i32) for number in rounded)
    return (a & 0xFF | b << 8) | (c << 16 | d << 24)


def _pack_signed(levels: Sequence[Value]) -> Value:
    return _pack_bytes([level + (_BYTE_ROUNDER + 128) for level in levels]) ^ _FLIP_SIGNS


class _IntegerAreas(NamedTuple, Generic[Field]):
    keys: Field
    """[key][feature], in bytes. The last key is repeated to fill a tile."""
    values: Field
    """[word of four keys][feature], with zeros after the last key."""
    value_sums: Field
    """[block][feature], for targets whose weights are stored less 127."""
    key_steps: Field
    value_steps: Field
    value_middles: Field
    queries: Field
    query_words: Field
    scores: Field
    weights: Field
    outputs: Field


@dataclass(frozen=True)
class IntegerAttend:
    spec: AttentionSpec
    tile: AttentionTile
    parts: int = 1

    @property
    def name(self) -> str:
        return f"integer_attend_{self.spec.name}_tile{self.tile.height}x{self.tile.width}"

    def scratch(self, keys: int) -> _IntegerAreas[int]:
        keys, width = round_up(keys, _BLOCK), self.tile.width
        size, values = (padded_size(n, f32) for n in (self.spec.head_dim, self.spec.value_size))
        return _IntegerAreas(
            *(keys * size // WORD, keys * values // WORD, keys * values // _BLOCK),
            *(size, values, values),
            *(Panel.size(width, 1, size), width * size // WORD),
            *(_BLOCK * width, _BLOCK * width // WORD, Panel.size(width, 1, values)),
        )

    def emit(self, k: Builder) -> None:
        ctx = AttentionContext(k, self.spec)
        plan, run = ctx.plan, ctx.task // self.parts
        leader = ctx.enter(run * plan.share)
        first_query, end = ctx.task % self.parts * self.tile.width, leader.number + plan.share
        with (
            k.when(first_query < ctx.plan.q_len),
            k.loop(end, start=leader.number, name="head") as number,
        ):
            heads = (Head(leader.batch, n) for n in (number, (number + 1).at_most(end - 1)))
            tensors, next_tensors = (_tensors_of(ctx, head) for head in heads)
            self._attend(ctx, tensors, next_tensors, first_query)

    def _attend(
        self, ctx: AttentionContext, tensors: list[Matrix], next_tensors: list[Matrix], first: Value
    ) -> None:
        k, tile, (queries, keys, values, outputs) = ctx.k, self.tile, tensors
        areas = _IntegerAreas[Pointer](*map(ctx.area, range(len(_IntegerAreas._fields))))
        _round_keys(ctx, areas, keys, tile)
        _round_values(ctx, areas, values, tile)
        with k.loop(
            ctx.plan.q_len, start=first, step=self.parts * tile.width, name="chunk"
        ) as start:
            count = (ctx.plan.q_len - start).at_most(tile.width)
            ahead = _HeadPrefetcher(ctx, next_tensors, start, count)
            for vectors, applies in ((2, count > tile.lanes), (1, count <= tile.lanes)):
                with k.when(applies):
                    chunk = _Chunk(ctx, areas, tile, vectors, queries.from_(start), count)
                    with k.loop(ctx.call.kv_len, step=_BLOCK, name="block") as first_key:
                        chunk.attend(first_key, ahead)
                    chunk.finish(outputs.from_(start), count)


def _tensors_of(ctx: AttentionContext, head: Head) -> list[Matrix]:
    heads = {Q: head, K: ctx.key_head(head), V: ctx.key_head(head), OUT: head}
    return [ctx.matrix(number, owner) for number, owner in heads.items()]


class _HeadPrefetcher:
    """Fetches a chunk's rows of the next head. They lie far apart, so the CPU would not."""

    def __init__(
        self, ctx: AttentionContext, tensors: list[Matrix], first: Value, count: Value
    ) -> None:
        self._k, self._tensors, spec = ctx.k, tensors, ctx.spec
        self._sizes = spec.head_dim, spec.head_dim, spec.value_size, spec.value_size
        self._row, self._end = ctx.k.variable(first), first + count
        self._rows_at_once = (count * WORD - 1) // ctx.call.kv_len + 1

    def fetch(self) -> None:
        """Once for each word of keys."""
        end = (self._row + self._rows_at_once).at_most(self._end)
        with self._k.loop(end, start=self._row.get(), name="fetch") as row:
            for tensor, size in zip(self._tensors, self._sizes, strict=True):
                fetch_row(tensor.at(row), size, level=2)
        self._row.set(end)


class _Columns:
    """Some features of all the keys or values: each is about `middle` + `step` x its level."""

    def __init__(self, rows: Matrix, count: Value, present: int, lanes: int) -> None:
        k, self._rows, self._present, self._lanes = count.k, rows, present, lanes
        low, high = (k.variable(self._load(k.index(0))) for _ in range(2))
        nan_flag = k.accumulator(f32, lanes)
        with k.loop(count, name="range") as row:
            x = self._load(row)
            low.set(low.at_most(x))
            high.set(high.at_least(x))
            nan_flag.set(nan_flag + x * 0)
        self.middle = low * 0.5 + high * 0.5
        reach = (high - self.middle).at_least(self.middle - low).at_least(_LEAST_RANGE)
        self.step, self._inverse = reach * (1 / _LEVELS) + nan_flag, _LEVELS / reach

    def _load(self, row: Value) -> Value:
        return self._rows.at(row).load_first(self._present, self._lanes)

    def levels(self, row: Value) -> Value:
        return (self._load(row) - self.middle) * self._inverse


def _column_runs(size: int, tile: AttentionTile) -> list[tuple[int, int]]:
    """The first feature and the lanes of each run that is rounded together."""
    return [
        (first, min(tile.width, round_up(size - first, tile.lanes)))
        for first in range(0, size, tile.width)
    ]


def _round_keys(
    ctx: AttentionContext, areas: _IntegerAreas[Pointer], source: Matrix, tile: AttentionTile
) -> None:
    k, size, count = ctx.k, ctx.spec.head_dim, ctx.call.kv_len
    to = Matrix(areas.keys.to(i8), padded_size(size, f32))
    for first, lanes in _column_runs(size, tile):
        columns = _Columns(source.from_(0, first), count, size - first, lanes)
        (areas.key_steps + first).store(columns.step)
        with k.loop((count + 7) & -8, name="keys") as key:
            levels = columns.levels(key.at_most(count - 1))
            rounded = levels + (ROUNDER + input_offset(k.target))
            to.at(key, first).store(rounded.cast("bitcast", i32).cast("trunc", i8))


def _round_values(
    ctx: AttentionContext, areas: _IntegerAreas[Pointer], source: Matrix, tile: AttentionTile
) -> None:
    k, size, count = ctx.k, ctx.spec.value_size, ctx.call.kv_len
    to, sums = (Matrix(a.to(i32), padded_size(size, f32)) for a in (areas.values, areas.value_sums))
    for first, lanes in _column_runs(size, tile):
        columns = _Columns(source.from_(0, first), count, size - first, lanes)
        (areas.value_steps + first).store(columns.step)
        (areas.value_middles + first).store(columns.middle)
        with k.loop(count, step=WORD, name="values") as key:
            levels = [columns.levels((key + i).at_most(count - 1)) for i in range(WORD)]
            to.at(key // WORD, first).store(_pack_signed(levels) & _present_bytes(count - key))
    if input_offset(k.target):
        return
    dot = dot_with(k.constant(0x7F7F7F7F, i32, tile.lanes))
    with k.loop(count, step=_BLOCK) as block, k.loop(size, step=tile.lanes) as first_col:
        total = k.accumulator(i32, tile.lanes)
        with k.loop((block + _BLOCK).at_most(count), start=block, step=WORD, name="sum") as key:
            total.set(dot(total.get(), to.at(key // WORD, first_col).load(tile.lanes)))
        sums.at(block // _BLOCK, first_col).store(total.get())


def _present_bytes(keys_left: Value) -> Value:
    """A word with all bits set in the byte of each key that exists."""
    return ((keys_left.like(1) << 8 * keys_left.at_most(WORD)) - 1).cast("trunc", i32)


class _Chunk:
    """`vectors` of queries. Every list has an entry for each of those."""

    def __init__(
        self,
        ctx: AttentionContext,
        areas: _IntegerAreas[Pointer],
        tile: AttentionTile,
        vectors: int,
        queries: Matrix,
        count: Value,
    ) -> None:
        k, width, spec = ctx.k, vectors * tile.lanes, ctx.spec
        k.require_registers((tile.height + 1) * vectors + 1)
        self.k, self.ctx, self.areas, self.tile = k, ctx, areas, tile
        self.offsets = range(0, width, tile.lanes)
        self.words = Matrix(areas.query_words.to(i32), width)
        self.scores, self.weights = (
            Matrix(areas.scores, width),
            Matrix(areas.weights.to(i32), width),
        )
        self.outputs = Panel(k, areas.outputs, width, padded_size(spec.value_size, f32))
        panels.clear(k, areas.outputs, self.outputs.cols * width, tile.lanes)
        panel = Panel(k, areas.queries, width, spec.head_dim)
        panel.fill_tile(0, queries, count, panel.cols)
        self.steps = [self._round_queries(panel.tile(0), offset) for offset in self.offsets]
        """What one unit of an integer score stands for. NaN if the query or any key has one."""
        self.maxima = [k.variable(k.constant(0, f32, tile.lanes)) for _ in self.offsets]
        self.totals = [k.accumulator(f32, tile.lanes) for _ in self.offsets]

    def _round_queries(self, features: Matrix, offset: int) -> Value:
        k, lanes, size = self.k, self.tile.lanes, self.ctx.spec.head_dim

        def word_from(first: Value) -> list[Value]:
            steps = self.areas.key_steps + first
            return [features.at(first + i, offset).load(lanes) * steps[i] for i in range(WORD)]

        reach, nan_flag = k.accumulator(f32, lanes), k.accumulator(f32, lanes)
        with k.loop(size, step=WORD, name="reach") as first:
            a, b, c, d = map(abs, word_from(first))
            reach.set(reach.at_least(a.at_least(b).at_least(c.at_least(d))))
            nan_flag.set(nan_flag + ((a + b) + (c + d)) * 0)
        reach.set(reach.at_least(_LEAST_RANGE))
        scale = self.ctx.scale()
        inverse = scale.like(-_LEVELS).where(scale < 0, _LEVELS) / reach
        with k.loop(size, step=WORD, name="queries") as first:
            word = _pack_signed([feature * inverse for feature in word_from(first)])
            self.words.at(first // WORD, offset).store(word)
        return reach * (abs(scale) * (1 / _LEVELS)) + nan_flag

    def attend(self, first_key: Value, ahead: _HeadPrefetcher) -> None:
        count = (self.ctx.call.kv_len - first_key).at_most(_BLOCK)
        tops, factors = self._score(first_key, count), []
        sums = self._weigh(tops, count, ahead)
        for step, top, added, maximum, total in zip(
            self.steps, tops, sums, self.maxima, self.totals, strict=True
        ):
            before = maximum.get()
            maximum.set(before.at_least(top))
            decay, share = exp((before - maximum) * step), exp((top - maximum) * step)
            total.set(total * decay + added.cast("sitofp", f32) * share)
            factors.append((decay, share))
        self._add_values(first_key, count, factors)

    def _score(self, first_key: Value, count: Value) -> list[Value]:
        """Store the block's scores, and return their maxima."""
        k, lanes, height, size = self.k, self.tile.lanes, self.tile.height, self.ctx.spec.head_dim
        keys = Matrix(self.areas.keys.to(i32), padded_size(size, f32) // WORD).from_(first_key)
        tops = [k.accumulator(f32, lanes) for _ in self.offsets]
        unroll = math.gcd(size // WORD, self.tile.unroll)
        with k.loop((count + (WORD - 1)) & -WORD, step=height, name="score") as key:
            start = k.constant(ROUNDER_BITS, i32, lanes)
            sums = [[k.variable(start) for _ in self.offsets] for _ in range(height)]
            with k.loop(size // WORD, step=unroll, name="inner") as word:
                queries, rows = self.words.from_(word), keys.from_(key, word)
                for turn in range(unroll):
                    dots = [dot_with(queries.at(turn, i).load_here(lanes)) for i in self.offsets]
                    for row, totals in enumerate(sums):
                        x = rows.at(row, turn).load().splat(lanes)
                        for total, dot in zip(totals, dots, strict=True):
                            total.set(dot(total.get(), x))
            for offset, top, column in zip(
                self.offsets, tops, zip(*sums, strict=True), strict=True
            ):
                scores = [total.get().cast("bitcast", f32) for total in column]
                for row, score in enumerate(scores):
                    self.scores.from_(key).at(row, offset).store(score)
                top.set(top.at_least(functools.reduce(Value.at_least, scores)))
        return [top.get() for top in tops]

    def _weigh(self, tops: list[Value], count: Value, ahead: _HeadPrefetcher) -> list[Value]:
        """Store the block's weights as words, and return their sums."""
        k, lanes, is_unsigned = self.k, self.tile.lanes, input_offset(self.k.target) > 0
        a, b, c = _weight_fit()
        slopes = [step * a for step in self.steps]
        sums = [k.accumulator(i32, lanes) for _ in self.offsets]

        def weight(gap: Value, slope: Value) -> Value:
            line = (gap * slope + b).at_least(b - a * _REACH)
            root = line * line + c
            root = root * root
            root = root * root
            return root * root + (_BYTE_ROUNDER + (not is_unsigned))

        with k.loop(count, step=WORD, name="weights") as key:
            ahead.fetch()
            ones = (_present_bytes(count - key) & 0x01010101).splat(lanes)
            for offset, top, slope, total in zip(self.offsets, tops, slopes, sums, strict=True):
                scores = [self.scores.from_(key).at(i, offset).load(lanes) for i in range(WORD)]
                word = _pack_bytes([weight(score - top, slope) for score in scores])
                word = word if is_unsigned else word ^ _FLIP_SIGNS
                self.weights.at(key // WORD, offset).store(word)
                total.set(dot_with(ones)(total.get(), word))
        correction = count.cast("trunc", i32) * (0 if is_unsigned else _LEVELS)
        return [total + correction for total in sums]

    def _add_values(
        self, first_key: Value, count: Value, factors: list[tuple[Value, Value]]
    ) -> None:
        k, lanes, height, size = self.k, self.tile.lanes, self.tile.height, self.ctx.spec.value_size
        stride, is_unsigned = padded_size(size, f32), input_offset(k.target) > 0
        values = Matrix(self.areas.values.to(i32), stride).from_(first_key // WORD)
        starts = Matrix(self.areas.value_sums.to(i32), stride).at(first_key // _BLOCK)

        def start_sums(feature: Value) -> list[Variable]:
            start = k.constant(0, i32) if is_unsigned else (starts + feature).load()
            return [k.variable(start.splat(lanes)) for _ in self.offsets]

        with k.loop(size, step=height, name="mix") as first:
            sums = [start_sums(first + row) for row in range(height)]
            with k.loop((count + (WORD - 1)) // WORD, name="inner") as word:
                weights = [self.weights.at(word, i).load_here(lanes) for i in self.offsets]
                for row, totals in enumerate(sums):
                    x = (values.at(word, first) + row).load().splat(lanes)
                    for total, weight in zip(totals, weights, strict=True):
                        signed, other = (x, weight) if is_unsigned else (weight, x)
                        total.set(dot_with(signed)(total.get(), other))
            for row, totals in enumerate(sums):
                for offset, total, (decay, share) in zip(
                    self.offsets, totals, factors, strict=True
                ):
                    at = self.outputs.tile(0).from_(first).at(row, offset)
                    at.store(at.load(lanes) * decay + total.cast("sitofp", f32) * share)

    def finish(self, to: Matrix, count: Value) -> None:
        k, areas, size = self.k, self.areas, self.ctx.spec.value_size
        group, reciprocals = max(self.tile.lanes, panels.GROUP), k.array(f32, self.tile.width)
        for offset, total in zip(self.offsets, self.totals, strict=True):
            (reciprocals + offset).store(1 / total)

        def restore(row: Value, col: Value, sums: Value) -> Value:
            steps, middles = (
                (a + col).load(group) for a in (areas.value_steps, areas.value_middles)
            )
            return sums * reciprocals[row] * steps + middles

        self.outputs.drain(to, count, k.index(size), group, restore)
