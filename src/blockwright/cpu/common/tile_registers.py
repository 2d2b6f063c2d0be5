"""A product in AMX's eight registers: up to 2 x 2 of sums, two of inputs and two of weights.

Each holds up to 16 rows of 16 words. A word is four bytes, or two bfloat16, of neighbouring inputs.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from blockwright.cpu.common.matrix import Matrix
from blockwright.jit.builder import Builder
from blockwright.jit.scalars import i8, i32, i64
from blockwright.jit.values import Value

SIDE = 16
"""The most rows in a register, and the most words in each."""
_INPUTS, _WEIGHTS = 4, 6  # their first registers


@contextmanager
def configured(k: Builder, depth: int) -> Iterator[None]:
    """Shape this thread's registers for steps of `depth` words, and release them afterwards.

    Other libraries shape them too, so no task relies on what the last one left.
    """
    rows = [SIDE] * _WEIGHTS + [depth] * 2
    words = [SIDE] * _INPUTS + [depth] * 2 + [SIDE] * 2
    palette = 1
    shapes = struct.pack("<B15x8H16x8B8x", palette, *(i32.size * n for n in words), *rows)
    table = k.array(i64, len(shapes) // i64.size)
    for place, (word,) in enumerate(struct.iter_unpack("<q", shapes)):
        table[place] = word
    k.call_void("llvm.x86.ldtilecfg", table.address)
    yield
    k.call_void("llvm.x86.tilerelease")


@dataclass(frozen=True)
class TileSums:
    """`height` rows by `width` outputs, each 16 or 32. Every `Matrix` here is one of words."""

    k: Builder
    instruction: str
    height: int
    width: int

    def load(self, sums: Matrix) -> None:
        for register, part in self._parts(sums):
            self._move("tileloadd64", register, part)

    def store(self, to: Matrix) -> None:
        for register, part in self._parts(to):
            self._move("tilestored64", register, part)

    def add(self, inputs: Matrix, weights: Matrix) -> None:
        """Add one step's products, of [row][word] and [word][output]."""
        for row in range(self.height // SIDE):
            self._move("tileloadd64", _INPUTS + row, inputs.from_(row * SIDE))
            for col in range(self.width // SIDE):
                if row == 0:
                    self._move("tileloadd64", _WEIGHTS + col, weights.from_(0, col * SIDE))
                registers = map(self._name, (2 * row + col, _INPUTS + row, _WEIGHTS + col))
                self.k.call_void(f"llvm.x86.{self.instruction}", *registers)

    def _parts(self, sums: Matrix) -> Iterator[tuple[int, Matrix]]:
        for row in range(self.height // SIDE):
            for col in range(self.width // SIDE):
                yield 2 * row + col, sums.from_(row * SIDE, col * SIDE)

    def _move(self, instruction: str, register: int, at: Matrix) -> None:
        stride = self.k.index(at.stride * i32.size)
        self.k.call_void(f"llvm.x86.{instruction}", self._name(register), at.start.address, stride)

    def _name(self, register: int) -> Value:
        return self.k.constant(register, i8)
