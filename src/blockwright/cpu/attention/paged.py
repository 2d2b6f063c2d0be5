"""Attention of any tokens to the keys and values that their sequences have in pages.

A *row* is one head of one token. Neighbouring tokens of a sequence make a *run*, and the rows of a
run that share a head of keys pass each page together, a tile at a time.

A sequence's pages are dealt out in turn to `PARTS` softmaxes, which are merged at the end. With few
tokens, the parts are separate tasks. A row's bits are the same either way, and whatever other rows
there are, so a token that is checked in a batch gets the result that it would get alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np

from blockwright.core.integers import round_up
from blockwright.cpu.attention.pages import (
    PAGE_TOKENS,
    Heads,
    Page,
    PageFormat,
    PageTables,
    find_page,
    is_below,
    row_of,
)
from blockwright.cpu.common import exponential
from blockwright.cpu.common.matrix import Matrix
from blockwright.cpu.common.prefetch import fetch_row
from blockwright.jit.builder import Builder
from blockwright.jit.call import Double, Field, Ptr, add_task_parameters, decode_double, read_record
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import boolean, f32, i64, q8
from blockwright.jit.target import Target
from blockwright.jit.values import Index, Value, Variable

PARTS = 4
MOST_HEADS_IN_GROUP = 128
_TILE_ROWS = 6
_RUN_ELEMENTS = 3072  # of queries; they and their sums then stay in L1 beside a page
_LOWEST = float(np.finfo(np.float32).min)


class PagedCall(NamedTuple, Generic[Field]):
    """It follows the `PageTables`, and the queries' `Heads` follow it."""

    tasks: Field
    window: Field
    scale: Double[Field]
    softcap: Double[Field]
    visible: Ptr[Field]
    """For each token and page, a word with a bit set for each key that may be seen."""
    visible_token_stride: Field
    visible_page_stride: Field
    bias: Ptr[Field]
    """[heads, distances]. The last serves all greater distances."""
    distances: Field
    out: Ptr[Field]
    """[token, head, feature], or when the kernel `splits`, [token, head, part, `state_size`]."""


def state_size(target: Target, value_size: int) -> int:
    """A softmax's weighted sum of values, then a vector each of its weights' sum and peak."""
    return round_up(value_size, target.lanes(f32)) + 2 * target.lanes(f32)


def _merge_parts(states: Matrix, value_size: int, to: Pointer) -> None:
    k, lanes = to.k, to.k.target.lanes(f32)
    sums_at = round_up(value_size, lanes)
    peaks = [states.at(part, sums_at + lanes).load(lanes) for part in range(PARTS)]
    peak = peaks[0]
    for other in peaks[1:]:
        peak = peak.at_least(other)
    shares = [exponential.exp(own - peak) for own in peaks]

    def weighted(col: Index) -> Value:
        total = k.constant(0, f32, lanes)
        for part, share in enumerate(shares):
            total = total + states.at(part, col).load(lanes) * share
        return total

    total = weighted(sums_at).fold(1)
    inverse = (1 / total).where(~total.equals(0), 0)
    for col in range(0, value_size, lanes):
        (to + col).store_first(value_size - col, weighted(col) * inverse)


@dataclass(frozen=True)
class MergeParts:
    """Its arguments are the number of rows, their states and their results."""

    value_size: int
    name = "merge_parts"

    def emit(self, k: Builder) -> None:
        arguments, _, _ = add_task_parameters(k)
        states = Matrix(Pointer(arguments[1], f32), state_size(k.target, self.value_size))
        with k.loop(arguments[0], name="row") as row:
            to = Pointer(arguments[2], f32) + row * self.value_size
            _merge_parts(states.from_(row * PARTS), self.value_size, to)


@dataclass(frozen=True)
class PagedForward:
    format: PageFormat
    group: int
    """How many heads of queries share a head of keys."""
    splits: bool
    has_bias: bool = False
    has_softcap: bool = False

    @property
    def name(self) -> str:
        return f"paged_{self.format.name}_group{self.group}" + "_split" * self.splits

    @property
    def run_tokens(self) -> int:
        size = max(self.format.key_size, self.format.value_size, 64)
        return max(_RUN_ELEMENTS // size // self.group, 1)

    def emit(self, k: Builder) -> None:
        arguments, task, _ = add_task_parameters(k)
        run = _Run(self, arguments)
        turn = k.variable(0)
        # Parts go outermost, since short sequences have pages only in the first.
        with (
            k.loop(PARTS if self.splits else 1, name="part") as part,
            self._runs(run.tables) as (owner, first, count),
            k.loop(run.tables.key_heads, name="head") as head,
        ):
            with k.when(turn.equals(task)):
                run.attend(owner, first, count, head, part)
            turn.set((turn + 1).where(turn + 1 < run.call.tasks, 0))

    @contextmanager
    def _runs(self, tables: PageTables[Value]) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over each run's owner, first token and number of tokens."""
        k, owners = tables.tokens.k, Pointer(tables.owners, i64)
        first = k.variable(0)
        with k.repeat(more := k.variable(first < tables.tokens)):
            owner, count = owners[first], k.variable(1)

            def continues() -> Value:
                following = owners[(first + count).at_most(tables.tokens - 1)]
                has_room = (count < self.run_tokens) & (first + count < tables.tokens)
                return has_room & following.equals(owner)

            with k.repeat(grows := k.variable(continues())):
                count += 1
                grows.set(continues())
            yield owner, first.get(), count.get()
            first += count
            more.set(first < tables.tokens)


class _Run:
    def __init__(self, kernel: PagedForward, arguments: Pointer) -> None:
        self.k = k = arguments.k
        self.kernel, self.format, self.lanes = kernel, kernel.format, k.target.lanes(f32)
        self.tables = read_record(PageTables[Value], arguments)
        self.call = read_record(PagedCall[Value], rest := arguments + len(PageTables._fields))
        self.given = read_record(Heads[Value], rest + len(PagedCall._fields))
        self.vectors = 4 if k.target.registers >= 32 else 2
        self.sums_at = round_up(self.format.value_size, self.lanes)
        self.size = state_size(k.target, self.format.value_size)
        most, width = (
            kernel.run_tokens * kernel.group + _TILE_ROWS,
            round_up(self.format.key_size, 16),
        )
        self.queries = Matrix(k.array(f32, most * width), width)
        self.states, self.most_rows = k.array(f32, PARTS * most * self.size), most
        self.weights = Matrix(k.array(f32, _TILE_ROWS * PAGE_TOKENS), PAGE_TOKENS)
        self.corrections, self.biases = k.array(f32, _TILE_ROWS), k.array(f32, PAGE_TOKENS)
        self.tokens, self.heads, self.positions = (k.array(i64, most) for _ in range(3))

    def _states_of(self, part: Index) -> Matrix:
        return Matrix(self.states + part * (self.most_rows * self.size), self.size)

    def _gather_rows(self, first: Value, rows: Value, key_head: Value) -> tuple[Value, Value]:
        """The last row is repeated to fill a tile. Gives their least and greatest positions."""
        k, group, tables = self.k, self.kernel.group, self.tables
        scale, size = decode_double(self.call.scale, f32), self.format.key_size
        least, most = k.variable(tables.width * PAGE_TOKENS), k.variable(-1)
        with k.loop(rows + (_TILE_ROWS - 1), name="query") as row:
            real = row.at_most(rows - 1)
            token, head = first + real // group, key_head * group + real % group
            position = Pointer(tables.positions, i64)[token]
            position = position.where(is_below(position, tables.width * PAGE_TOKENS), -1)
            self.tokens[row], self.heads[row], self.positions[row] = token, head, position
            least.set(least.at_most(position))
            most.set(most.at_least(position))
            for col in range(0, size, self.lanes):
                query = (row_of(self.given, head, token) + col).load_first(size - col, self.lanes)
                self.queries.at(row, col).store(query * scale)
        return least.get(), most.get()

    def attend(
        self, owner: Value, first: Value, count: Value, key_head: Value, part: Value
    ) -> None:
        k, tables, rows = self.k, self.tables, count * self.kernel.group
        least, most = self._gather_rows(first, rows, key_head)
        oldest = (least - self.call.window + 1).at_least(0) // PAGE_TOKENS
        end = (most + PAGE_TOKENS) // PAGE_TOKENS
        with k.loop(part + 1 if self.kernel.splits else PARTS, start=part, name="part") as number:
            states = self._states_of(number)
            with k.loop(rows + (_TILE_ROWS - 1), name="clear") as row:
                for col in range(0, self.size, self.lanes):
                    start = _LOWEST if col > self.sums_at else 0
                    states.at(row, col).store(k.constant(start, f32, self.lanes))
            start_place = oldest + (number + PARTS - oldest % PARTS) % PARTS
            with k.loop(end, start=start_place, step=PARTS, name="page") as place:
                found, later = (find_page(tables, owner, at) for at in (place, place + PARTS))
                with k.when(found >= 0, likely=True):
                    page, following = (
                        self.format.locate(tables.cache, one * tables.key_heads + key_head)
                        for one in (found, later.where(later >= 0, found))
                    )
                    present = (most + 1 - place * PAGE_TOKENS).at_most(PAGE_TOKENS)
                    self._pass_page(page, following, place, present, rows, states)
        self._finish(rows, part)

    def _pass_page(
        self, page: Page, following: Page, place: Value, present: Value, rows: Value, states: Matrix
    ) -> None:
        k, few = self.k, min(self.kernel.group, _TILE_ROWS)
        heights = sorted({few, _TILE_ROWS}) if self.kernel.splits else [_TILE_ROWS]
        with k.loop(rows, step=_TILE_ROWS, name="tile") as row:
            height = k.index(heights[0]).where(rows - row <= heights[0], _TILE_ROWS)
            for option in heights:
                with k.when(height.equals(option)):
                    self._score(page, self.queries.from_(row), option, present)
            with k.loop(height, name="softmax") as i:
                self._weigh(page, place, row + i, i, states.at(row + i, self.sums_at))
            for option in heights:
                with k.when(height.equals(option)):
                    self._add_values(page, following, states.from_(row), option, present)

    def _multiply(
        self,
        sums: list[list[Variable]],
        factors: Matrix,
        rows: Matrix,
        ahead: Matrix,
        depth: Index,
        cols: int,
    ) -> None:
        """Add `factors` @ `rows`, which have `cols` columns.

        `ahead` is what will be read next: a page's values after its keys, and then the next keys.
        """
        k, lanes = self.k, self.lanes
        k.require_registers((len(sums) + 1) * len(sums[0]) + 1)
        with k.loop(depth, name="inner") as step:
            if self.kernel.splits:  # then each page comes from memory, and is used once
                fetch_row(ahead.at(step), cols, level=2)
            line = [
                rows.at(step, col).load_first(cols - col, lanes) for col in range(0, cols, lanes)
            ]
            for number, totals in enumerate(sums):
                factor = factors.at(number, step).load_here(1)
                for total, vector in zip(totals, line, strict=True):
                    total += vector * factor

    def _score(self, page: Page, queries: Matrix, height: int, present: Value) -> None:
        k, width = self.k, self.vectors * self.lanes
        with k.loop(present, step=width, name="keys") as col:
            sums = [
                [k.accumulator(f32, self.lanes) for _ in range(self.vectors)] for _ in range(height)
            ]
            keys, ahead = page.keys.from_(0, col), Matrix(page.values.start + col, PAGE_TOKENS)
            self._multiply(sums, queries, keys, ahead, self.format.key_size, width)
            for row, totals in enumerate(sums):
                for number, total in enumerate(totals):
                    self.weights.at(row, col + number * self.lanes).store(total.get())

    def _find_visible(self, place: Value, row: Value, behind: Value) -> Value:
        """`behind` is how far the page's first key is from the query."""
        k, call = self.k, self.call
        at = self.tokens[row] * call.visible_token_stride + place * call.visible_page_stride
        word = Pointer(call.visible, i64)[at]
        listed = k.value(boolean, PAGE_TOKENS, f"bitcast {word.typed} to <{PAGE_TOKENS} x i1>")
        too_old = k.first_lanes((behind - call.window + 1).at_least(0), PAGE_TOKENS)
        return listed & k.first_lanes((behind + 1).at_least(0), PAGE_TOKENS) & ~too_old

    def _weigh(self, page: Page, place: Value, row: Value, in_tile: Value, state: Pointer) -> None:
        """Turn a row's scores into weights, and bring its sum and its peak up to date."""
        k, call, lanes = self.k, self.call, self.lanes
        behind, scores = (
            self.positions[row] - place * PAGE_TOKENS,
            self.weights.at(in_tile).load(PAGE_TOKENS),
        )
        if self.format.stored is q8:
            scores = scores * page.key_scales.load(PAGE_TOKENS)
        if self.kernel.has_softcap:
            softcap = decode_double(call.softcap, f32)
            scores = exponential.tanh(scores / softcap) * softcap
        if self.kernel.has_bias:
            table = Pointer(call.bias, f32) + self.heads[row] * call.distances
            with k.loop(PAGE_TOKENS, name="bias") as key:
                self.biases[key] = table[(behind - key).at_least(0).at_most(call.distances - 1)]
            scores = scores + self.biases.load(PAGE_TOKENS)
        is_visible = self._find_visible(place, row, behind)
        scores = scores.where(is_visible, -np.inf)
        before = (state + lanes).load(lanes)
        peak = before.at_least(scores.reduce(Value.at_least))
        weights = exponential.exp(scores - peak.shuffle([i % lanes for i in range(PAGE_TOKENS)]))
        correction = exponential.exp(before - peak)
        state.store(state.load(lanes) * correction + weights.fold(lanes))
        (state + lanes).store(peak)
        self.corrections[in_tile] = correction.shuffle([0])
        if self.format.stored is q8:
            weights = (weights * page.value_scales.load(PAGE_TOKENS)).where(is_visible, 0)
        self.weights.at(in_tile).store(weights)

    def _add_values(
        self, page: Page, following: Page, states: Matrix, height: int, present: Value
    ) -> None:
        """Only of the keys that are `present`, since a page's other slots may hold anything."""
        k, lanes, size = self.k, self.lanes, self.format.value_size
        for first in range(0, size, self.vectors * lanes):
            cols = range(first, min(first + self.vectors * lanes, size), lanes)
            sums = [
                [
                    k.variable(states.at(row, col).load(lanes) * self.corrections[row])
                    for col in cols
                ]
                for row in range(height)
            ]
            values, ahead = page.values.from_(0, first), Matrix(following.keys.start + first, size)
            self._multiply(sums, self.weights, values, ahead, present, cols.stop - first)
            for row, totals in enumerate(sums):
                for col, total in zip(cols, totals, strict=True):
                    states.at(row, col).store(total.get())

    def _finish(self, rows: Value, part: Value) -> None:
        k, out, size = self.k, Pointer(self.call.out, f32), self.format.value_size
        with k.loop(rows, name="finish") as row:
            number = self.tokens[row] * self.tables.key_heads * self.kernel.group + self.heads[row]
            if self.kernel.splits:
                to = out + (number * PARTS + part) * self.size
                for col in range(0, self.size, self.lanes):
                    (to + col).store(self._states_of(part).at(row, col).load(self.lanes))
            else:
                states = Matrix(self._states_of(0).at(row), self.most_rows * self.size)
                _merge_parts(states, size, out + number * size)
