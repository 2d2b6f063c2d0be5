"""The register tile that the sparse forward product, the dense product and attention share.

At each step of the depth it loads a few vectors of weights and broadcasts one input from each of
its rows. Where those come from is the caller's business.
"""

from collections.abc import Callable, Sequence

from blockwright.cpu.common import bfloat16, pairing
from blockwright.cpu.common.matrix import Matrix
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, i32
from blockwright.jit.values import Value


class TileSums:
    """`height` rows by `vectors` of sums, which start from `source`, or from zero.

    `ways` sets of them take turns, so that a small tile does not wait on its own results.
    """

    def __init__(
        self,
        k: Builder,
        real: Scalar,
        height: int,
        vectors: int,
        lanes: int,
        ways: int,
        source: Matrix | None = None,
    ) -> None:
        # Live at once: the sums, one step's weights and one broadcast input.
        k.require_registers((ways * height + 1) * vectors + 1)
        self.height = height
        self._lanes, self._offsets = lanes, range(0, vectors * lanes, lanes)
        self._sums = [
            [[k.accumulator(real, lanes) for _ in self._offsets] for _ in range(height)]
            for _ in range(ways)
        ]
        if source is None:
            return
        for row, totals in enumerate(self._sums[0]):
            for offset, total in zip(self._offsets, totals, strict=True):
                total.set(source.at(row, offset).load(lanes))

    def add(self, turn: int, weights: Pointer, input_of: Callable[[int], Value]) -> None:
        """Add the outer product of each row's input with the `weights`, widened as they load."""
        self.add_loaded(turn, lambda offset: (weights + offset).load_here(self._lanes), input_of)

    def add_loaded(
        self, turn: int, load_weights: Callable[[int], Value], input_of: Callable[[int], Value]
    ) -> None:
        """If both operands are int32, they are words of bfloat16, and add two steps at once."""
        vectors = list(map(load_weights, self._offsets))
        for row, totals in enumerate(self._sums[turn % len(self._sums)]):
            value = input_of(row).splat(self._lanes)
            for total, weight in zip(totals, vectors, strict=True):
                if weight.scalar is i32:
                    total.set(bfloat16.dot(total.get(), weight, value))
                else:
                    total += weight * value

    def add_to(self, rows: Sequence[Pointer]) -> None:
        """For one set of sums."""
        for start, totals in zip(rows, self._sums[0], strict=True):
            for offset, total in zip(self._offsets, totals, strict=True):
                (start + offset).store((start + offset).load(self._lanes) + total)

    def store(self, sink: Matrix, plus: Matrix | None = None, times: Pointer | None = None) -> None:
        """sink = the sums + `plus`, where each column of `plus` is multiplied by `times`."""
        for row, ways in enumerate(zip(*self._sums, strict=True)):
            for i, offset in enumerate(self._offsets):
                first, *others = (way[i] for way in ways)
                total = sum(others, first.get())
                if plus is not None:
                    earlier = plus.at(row, offset).load(self._lanes)
                    if times is not None:
                        earlier = earlier * (times + offset).load(self._lanes)
                    total = total + earlier
                sink.at(row, offset).store(total)


class PairedSums:
    """Like `TileSums`, for an even `height` of rows whose inputs lie together. See `pairing`."""

    def __init__(self, k: Builder, height: int, vectors: int, lanes: int, source: Matrix) -> None:
        k.require_registers((height + 2) * vectors + 1)
        self._lanes, self._rows = lanes, range(height)
        self._sums = {}
        for offset in range(0, vectors * lanes, lanes):
            starts = [source.at(row, offset).load(lanes) for row in self._rows]
            self._sums[offset] = list(map(k.variable, pairing.exchange_pairs(starts)))

    def add(self, weights: Pointer, inputs: Pointer) -> None:
        doubled = [pairing.load_doubled(weights + offset, self._lanes) for offset in self._sums]
        for row in self._rows[::2]:
            pair = pairing.broadcast_pair(inputs + row, self._lanes)
            for totals, halves in zip(self._sums.values(), doubled, strict=True):
                for total, half in zip(totals[row : row + 2], halves, strict=True):
                    total += half * pair

    def store(self, sink: Matrix) -> None:
        for offset, totals in self._sums.items():
            for row, sums in enumerate(pairing.exchange_pairs([total.get() for total in totals])):
                sink.at(row, offset).store(sums)
