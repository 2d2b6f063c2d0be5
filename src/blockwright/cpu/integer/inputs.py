"""The forms in which the integer product takes its rows, and how each becomes bytes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.cpu.common.matrix import Matrix, Range
from blockwright.cpu.conv.windows import PixelCursor, WindowGeometry, window_runs
from blockwright.cpu.integer import quantising
from blockwright.cpu.integer.quantising import SLACK, Run
from blockwright.cpu.sparse.arguments import SparseContext
from blockwright.jit.call import Field, Ptr, read_record
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import f32, i8, i32
from blockwright.jit.values import Value
from blockwright.weights.int8_dot import WORD


class InputArguments(NamedTuple, Generic[Field]):
    """A `WindowGeometry` follows them, which only a form with `windows` reads."""

    factors: Ptr[Field]
    """float32: one for each input, if the form is `smoothed`."""
    roundings: Ptr[Field]
    """For rounded windows, as `images.py` writes them."""


@dataclass(frozen=True)
class InputForm:
    windows: bool = False
    """Each row is a window of an image."""
    rounded: bool = False
    """They are bytes already: rounded rows, or images followed by `SLACK` bytes."""
    smoothed: bool = False
    rotation: int = 0

    @property
    def name(self) -> str:
        return "".join(f"_{name}" for name, is_set in vars(self).items() if is_set)

    def read(
        self, ctx: SparseContext, at: Pointer, rows: Range, words: Value, steps: Matrix
    ) -> Matrix:
        """The rows' words. The first row of `steps` gets their steps, and the second their zeros.

        `at` is where the `InputArguments` lie.
        """
        k, arguments = ctx.k, read_record(InputArguments[Value], at)
        windows = read_record(WindowGeometry[Value], at + len(InputArguments._fields))
        staged = Matrix(ctx.scratch.staged, words + SLACK // WORD + 1)

        def copy_rounding(source: Pointer, row: Value) -> None:
            for field in range(2):
                steps.at(field, row).to(i32).store((source.to(i32) + field).load())

        if self.rounded and self.windows:
            cursor = PixelCursor(windows, rows.first)
            with k.loop(rows.count, name="window") as row:
                corner = ctx.inputs.start.to(i8) + cursor.corner
                _copy_window(windows, corner, staged.at(row).to(i8))
                copy_rounding(Pointer(arguments.roundings, i32) + cursor.image * 2, row)
                cursor.advance()
            return staged
        if self.rounded:
            with k.loop(rows.count, name="row") as row:
                copy_rounding(ctx.inputs.at(rows.first + row + 1, -2), row)
            return ctx.inputs.from_(rows.first)

        @contextmanager
        def runs(row: Value) -> Iterator[Run]:
            if not self.windows:
                yield Run(ctx.inputs.at(rows.first + row), 0, ctx.plan.ins)
                return
            corner = ctx.inputs.start + PixelCursor(windows, rows.first + row).corner
            with window_runs(windows, corner) as (start, first):
                yield Run(start, first, windows.contiguous)

        factors = Pointer(arguments.factors, f32) if self.smoothed else None
        with quantising.quantise(k, runs, rows.count, staged, factors, self.rotation) as (
            row,
            rounding,
        ):
            rounding.store(steps.at(0, row), steps.at(1, row))
        return staged


def _copy_window(windows: WindowGeometry[Value], corner: Pointer, to: Pointer) -> None:
    k, lanes = corner.k, corner.k.target.vector_bytes
    with (
        window_runs(windows, corner) as (start, first),
        k.loop(windows.contiguous, step=lanes, name="copy") as col,
    ):
        (to + first + col).store((start + col).load(lanes))
