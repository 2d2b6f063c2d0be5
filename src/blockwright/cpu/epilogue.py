"""What comes before and after the sums of a forward product: the bias and the activation."""

from blockwright.cpu.activations import ACTIVATIONS
from blockwright.cpu.job import Job, Matrix
from blockwright.jit.pointers import Pointer
from blockwright.jit.values import Index, Value


def load_bias(job: Job, first: Value, count: Index, lanes: int) -> Value:
    """`count` biases from output `first` on, then zeros. All zeros if there is no bias."""
    bias = job.k.accumulator(job.blocks.real, lanes)
    with job.k.when(~job.operands.bias.equals(0)):
        bias.set((Pointer(job.operands.bias, job.blocks.dtype) + first).load_first(count, lanes))
    return bias.get()


def finish(
    job: Job,
    sums: Matrix,
    rows: Index,
    cols: Value,
    to: Matrix,
    activation: str | None,
    lanes: int,
) -> None:
    """Write the activation of `rows` x `cols` sums, which can be read in whole `lanes`."""
    k = job.k
    with k.loop(rows, name="finish") as row, k.loop(cols, step=lanes, name="finish.cols") as col:
        result = ACTIVATIONS[activation](sums.at(row, col).load(lanes))
        to.at(row, col).store_first(cols - col, result)
