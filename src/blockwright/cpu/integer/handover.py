"""What the integer product does with whole rows of results, while they are still in its cache.

It can normalise them, and round them for the next layer. A float32 matrix that nothing else reads
then never leaves the thread's scratch.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.cpu.common.matrix import Matrix, Range
from blockwright.cpu.fused.rows import RowChain
from blockwright.cpu.integer import quantising
from blockwright.cpu.sparse.arguments import SparseContext
from blockwright.jit.call import Field, Ptr, read_record
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import f32, i64
from blockwright.jit.values import Value

ROW_GAP = 16
"""Elements between rows in scratch, which spread them over the cache's sets."""


class HandoverArguments(NamedTuple, Generic[Field]):
    """The address of each of the norm's operands but the last follows them."""

    normalised: Ptr[Field]
    rounded: Ptr[Field]
    """Rounded rows, as `quantising.rounded_stride` describes."""
    factors: Ptr[Field]


@dataclass(frozen=True)
class Handover:
    """The default only stores the results. With any other, a task must have all the outputs."""

    norm: RowChain | None = None
    """Its float32 operands are the same for every row, except for number `norm_operand`."""
    norm_operand: int = 0
    rounds: bool = False
    smoothed: bool = False
    stores_results: bool = True
    stores_normalised: bool = True
    rotation: int = 0

    @property
    def name(self) -> str:
        return "_norm" * bool(self.norm) + "_round" * self.rounds

    @property
    def needs_whole_rows(self) -> bool:
        return self.norm is not None or self.rounds

    def emit(
        self, ctx: SparseContext, at: Pointer, rows: Range, results: Matrix, scratch: Pointer
    ) -> None:
        """`results` holds these rows. `at` is where the `HandoverArguments` lie."""
        k, outs, arguments = ctx.k, ctx.plan.outs, read_record(HandoverArguments[Value], at)
        if self.norm is not None:
            normalised = (
                Matrix(Pointer(arguments.normalised, f32), outs).from_(rows.first)
                if self.stores_normalised
                else Matrix(scratch, outs + ROW_GAP)
            )
            addresses = at.to(i64) + len(HandoverArguments._fields)
            places = [Pointer(addresses[i], f32) for i in range(len(self.norm.accesses) - 1)]
            with k.loop(rows.count, name="norm") as row:
                places[self.norm_operand] = results.at(row)
                self.norm.emit_row([*places, normalised.at(row)], outs)
            results = normalised
        if self.rounds:
            to = Matrix(Pointer(arguments.rounded, f32), quantising.rounded_stride(outs))
            to, factors = to.from_(rows.first), Pointer(arguments.factors, f32)
            with quantising.quantise(
                k,
                lambda row: nullcontext(quantising.Run(results.at(row), 0, outs)),
                rows.count,
                to,
                factors if self.smoothed else None,
                self.rotation,
            ) as (row, rounding):
                rounding.store(to.at(row + 1, -2), to.at(row + 1, -1))
