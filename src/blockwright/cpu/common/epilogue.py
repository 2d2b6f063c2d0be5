"""What comes before and after the sums of a forward product: bias, scales, residual, activation."""

from blockwright.cpu.common.activations import ACTIVATIONS
from blockwright.cpu.sparse.arguments import Job, Matrix, Run
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import q8
from blockwright.jit.values import Index, Value


def _bias(job: Job, first: Value, count: Index, lanes: int) -> Value:
    bias = job.k.accumulator(job.blocks.real, lanes)
    with job.k.when(~job.operands.bias.equals(0)):
        bias.set((Pointer(job.operands.bias, job.blocks.dtype) + first).load_first(count, lanes))
    return bias.get()


def start(job: Job, first: Value, count: Index, lanes: int) -> Value:
    """What the sums of `count` outputs from `first` begin as, followed by zeros."""
    if job.blocks.stored is q8:
        return job.k.constant(0, job.blocks.real, lanes)
    return _bias(job, first, count, lanes)


def result(
    job: Job, sums: Value, row: Value, first: Value, count: Value, activation: str | None
) -> Value:
    """What the finished sums of a row's `count` outputs from `first` become."""
    if job.blocks.stored is q8:
        scales = Pointer(job.operands.scales, job.blocks.real) + first
        sums = sums * scales.load_first(count, sums.lanes) + _bias(job, first, count, sums.lanes)
    if job.blocks.residual:
        residual = Matrix(Pointer(job.operands.residual, job.blocks.dtype), job.outputs.stride)
        sums = sums + residual.at(row, first).load_first(count, sums.lanes)
    return ACTIVATIONS[activation](sums)


def finish(
    job: Job, sums: Matrix, rows: Run, outs: Run, activation: str | None, lanes: int
) -> None:
    """Write the results of `sums`, which can be read in whole `lanes`."""
    k, to = job.k, job.outputs.from_(rows.first, outs.first)
    with k.loop(rows.count, name="finish") as row, k.loop(outs.count, step=lanes) as col:
        total, left = sums.at(row, col).load(lanes), outs.count - col
        total = result(job, total, rows.first + row, outs.first + col, left, activation)
        to.at(row, col).store_first(left, total)
