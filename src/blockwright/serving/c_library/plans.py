"""The plans that Python would make for the declared shapes, with numbers for their kernels."""

from typing import NamedTuple

from blockwright.cpu.common.launch import Machine
from blockwright.jit.call import CallHeader
from blockwright.jit.kernel import Kernel
from blockwright.jit.target import Target
from blockwright.program.definition import Definition
from blockwright.program.unpadding import TOKENS, UnpaddedGraph
from blockwright.runtime.plan import Plan
from blockwright.runtime.unpadded import round_tokens
from blockwright.serving.c_library.shapes import Sizes


class KernelList:
    """It stands where a machine's pool does, since nothing runs."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[Kernel, Target], int] = {}

    def run(self, call: bytes) -> object:
        raise TypeError("the kernels of a C library are not loaded")

    def reserve(self, threads: int) -> int:
        return 0


class ListingMachine(Machine):
    """In place of a kernel's address, it gives its number in the list, from 1."""

    def load_kernel(self, kernel: Kernel, tasks: int = 1, threads: int = 1) -> CallHeader[int]:
        assert isinstance(self.pool, KernelList)
        number = self.pool.numbers.setdefault((kernel, self.target), len(self.pool.numbers) + 1)
        return CallHeader(number, tasks, min(threads, tasks) or 1, 0)


class ShapePlans(NamedTuple):
    sizes: Sizes
    padded: Plan
    by_tokens: dict[int, Plan]
    """Those of the unpadded graph, from the fewest tokens up."""


def make_plans(
    definition: Definition, unpadded: UnpaddedGraph | None, sizes: Sizes, machine: Machine
) -> ShapePlans:
    padded, counts = Plan(definition.graph.bind_sizes(sizes), machine), list[int]()
    if unpadded is None:
        return ShapePlans(sizes, padded, {})
    most = sizes[unpadded.batch] * sizes[unpadded.length]
    # A result for each token is wanted for the padding too.
    tokens = most if any(unpadded.is_per_token) else sizes[unpadded.batch]
    while tokens <= most:
        counts.append(min(round_tokens(tokens), most))
        tokens = counts[-1] + 1
    graphs = {count: unpadded.graph.bind_sizes(sizes | {TOKENS: count}) for count in counts}
    plans = {count: Plan(graph, machine, batch_invariant=True) for count, graph in graphs.items()}
    return ShapePlans(sizes, padded, plans)
