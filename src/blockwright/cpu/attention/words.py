"""Operands and sums for bfloat16 dot products. `common/bfloat16.py` says what a word is.

Words lie in memory as float32, so that the same panels and factors serve both kinds of product.
"""

from collections.abc import Callable

from blockwright.core.integers import ceil_div
from blockwright.cpu.common import bfloat16
from blockwright.cpu.common.bfloat16 import PAIR
from blockwright.cpu.common.matrix import Matrix
from blockwright.cpu.common.microkernel import TileSums
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import bf16, f32, i16, i32
from blockwright.jit.values import Value, concatenate

Finish = Callable[[int, Value], Value]
"""From the first lane of a vector of sums, and those sums, to what is stored."""

_ONES = 0x3F803F80


def by_vector(function: Callable[..., Value], *operands: Value) -> Value:
    """Apply a function of single vectors to operands that are several long."""
    lanes = operands[0].k.target.lanes(f32)
    pieces = (range(first, first + lanes) for first in range(0, operands[0].lanes, lanes))
    return concatenate([function(*(x.shuffle(piece) for x in operands)) for piece in pieces])


def upper_halves(earlier: Value, later: Value) -> Value:
    """Like `bfloat16.pair`, but rounding towards zero, which takes only one shuffle."""
    halves = PAIR * earlier.lanes
    picks = [half | 1 if half % PAIR == 0 else half + halves for half in range(halves)]
    return earlier.reinterpret(i16).shuffle(picks, later.reinterpret(i16)).reinterpret(i32)


def add_halves(sums: Value, words: Value) -> Value:
    return bfloat16.dot(sums, words, words.like(_ONES))


def as_rows(words: Matrix) -> Matrix:
    """The bfloat16 numbers in rows that are paired along their length."""
    return Matrix(words.start.to(bf16), words.stride * PAIR)


def pair_features(source: Matrix, rows: Value, size: int, to: Pointer) -> Matrix:
    """Copy to [row][word of two features]. Up to a vector past the end is overwritten."""
    k, words = rows.k, Matrix(to, ceil_div(size, PAIR))
    lanes = k.target.lanes(bf16)
    with k.loop(rows, name="narrow") as row:
        for first in range(0, size, lanes):
            piece = bfloat16.narrow(
                bfloat16.as_stored(source.at(row, first)).load_first(size - first, lanes)
            )
            words.at(row, first // PAIR).store(piece.reinterpret(f32))
    return words


def pair_rows(
    source: Matrix, rows: Value, size: int, to: Matrix, is_kept: Matrix | None = None
) -> None:
    """Copy to [word of two rows][feature], in whole vectors.

    A row that does not exist, or whose byte in `is_kept` is zero, becomes zeros.
    """
    k, lanes = rows.k, rows.k.target.lanes(f32)
    with k.loop(rows, step=PAIR, name="pair") as row:
        both = row, (row + 1).at_most(rows - 1)
        low, high = k.constant(0xFFFF, i32), k.constant(-0x10000, i32).where(row + 1 < rows, 0)
        if is_kept is not None:
            low, high = (
                bits.where(~is_kept.at(number).load().equals(0), 0)
                for bits, number in zip((low, high), both, strict=True)
            )
        for first in range(0, size, lanes):
            starts = (bfloat16.as_stored(source.at(number, first)) for number in both)
            steps = (start.load_first(size - first, lanes) for start in starts)
            words = bfloat16.pair(*steps) & (low | high)
            to.at(row // PAIR, first).store(words.reinterpret(f32))


class DotSums(TileSums):
    """Its weights and inputs are words."""

    def __init__(
        self, k: Builder, height: int, vectors: int, lanes: int, ways: int, finish: Finish | None
    ) -> None:
        super().__init__(k, f32, height, vectors, lanes, ways)
        self._finish = finish

    def add(self, turn: int, weights: Pointer, input_of: Callable[[int], Value]) -> None:
        super().add(turn, weights.to(i32), lambda row: input_of(row).reinterpret(i32))

    def store(self, sink: Matrix, plus: Matrix | None = None, times: Pointer | None = None) -> None:
        if self._finish is not None:
            for ways in zip(*self._sums, strict=True):
                for offset, first, *others in zip(self._offsets, *ways, strict=True):
                    first.set(self._finish(offset, sum(others, first.get())))
            del self._sums[1:]
        super().store(sink, plus, times)
