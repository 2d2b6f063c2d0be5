"""What comes before and after the sums of a forward product: bias, scales, residual, activation."""

from blockwright.cpu.common.activations import ACTIVATIONS, rough_gelu
from blockwright.cpu.common.matrix import Matrix, Range
from blockwright.cpu.sparse.arguments import SparseContext
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import f32, q8
from blockwright.jit.values import Index, Value


def load_bias(ctx: SparseContext, first: Value, count: Index, lanes: int) -> Value:
    bias = ctx.k.accumulator(ctx.spec.real, lanes)
    with ctx.k.when(~ctx.operands.bias.equals(0)):
        bias.set((Pointer(ctx.operands.bias, ctx.spec.dtype) + first).load_first(count, lanes))
    return bias.get()


def initial_sums(ctx: SparseContext, first: Value, count: Index, lanes: int) -> Value:
    """What the sums of `count` outputs from `first` begin as, followed by zeros."""
    if ctx.spec.stored is q8:
        return ctx.k.constant(0, ctx.spec.real, lanes)
    return load_bias(ctx, first, count, lanes)


def apply(
    ctx: SparseContext, sums: Value, row: Value, first: Value, count: Value, activation: str | None
) -> Value:
    """What the finished sums of a row's `count` outputs from `first` become."""
    if ctx.spec.stored is q8:
        scales = Pointer(ctx.operands.scales, ctx.spec.real) + first
        sums = sums * scales.load_first(count, sums.lanes)
        sums = sums + load_bias(ctx, first, count, sums.lanes)
    if ctx.spec.residual:
        residual = Matrix(Pointer(ctx.operands.residual, ctx.spec.dtype), ctx.outputs.stride)
        sums = sums + residual.at(row, first).load_first(count, sums.lanes)
    # Beside the rounding of a program's inputs, its error is small.
    is_rough = activation == "gelu" and ctx.spec.dots and ctx.spec.dtype is f32
    return rough_gelu(sums) if is_rough else ACTIVATIONS[activation](sums)


def write_results(
    ctx: SparseContext, sums: Matrix, rows: Range, outs: Range, activation: str | None, lanes: int
) -> None:
    """Write the results of `sums`, which can be read in whole `lanes`."""
    k, to = ctx.k, ctx.outputs.from_(rows.first, outs.first)
    with k.loop(rows.count, name="finish") as row, k.loop(outs.count, step=lanes) as col:
        total, left = sums.at(row, col).load(lanes), outs.count - col
        total = apply(ctx, total, rows.first + row, outs.first + col, left, activation)
        to.at(row, col).store_first(left, total)
