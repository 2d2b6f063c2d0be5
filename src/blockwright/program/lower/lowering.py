"""From a graph whose sizes are known to kernel calls. Operators lower themselves through this."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from blockwright.cpu.common.launch import Machine
from blockwright.cpu.fused import rows_launch
from blockwright.cpu.fused.rows import Instruction
from blockwright.jit.call import Call
from blockwright.program.graph import Graph, Node, Type, Value, as_tuple
from blockwright.program.lower.regions import Buffer, Padded, Region, Windows, row_major
from blockwright.program.lower.steps import Label, Step


class Lowering:
    """Collects the steps that operators add, and works out which each must wait for."""

    def __init__(self, machine: Machine, *, batch_invariant: bool = False) -> None:
        self.machine, self.batch_invariant = machine, batch_invariant
        """If it is, only kernels whose rounding does not depend on the number of rows are used."""
        self.steps: list[Step] = []
        self.label = Label("copy", "")
        self.last_writer: dict[Buffer, Step] = {}
        """It waits for a buffer's earlier writers, so it stands for them."""
        self._memo: dict[object, Region] = {}
        self.graph: Graph
        self.node: Node
        """The one that is being lowered."""
        self.handed_over: dict[Node, Region] = {}
        """What an earlier node's kernel has made for a later one, whose operator collects it."""
        self.expendable: set[Value] = set()
        """The buffers of state that only one node reads."""

    def lower_graph(self, graph: Graph, inputs: Sequence[Region]) -> tuple[Region, ...]:
        def lower_node(node: Node, operands: list[Any]) -> Any:
            self.graph, self.node = graph, node
            return self._lower_node(node, operands)

        outer = self.label
        outputs = graph.evaluate(inputs, lower_node, lambda value: self.constant(value.array))
        outputs = tuple(map(self.as_region, outputs))
        self.label = outer
        return outputs

    def as_region(self, operand: Any) -> Any:
        """Write out a value that is still `Windows` or `Padded`."""
        if isinstance(operand, Padded):
            return self.memoize(operand, lambda: self._write_padded(operand))
        is_windows = isinstance(operand, Windows)
        return self.reshape(operand.region, operand.shape) if is_windows else operand

    def _write_padded(self, padded: Padded) -> Region:
        x, outer, self.label = padded.region, self.label, self.label._replace(operator="pad")
        inside = whole = self.empty(Type(x.dtype, padded.shape))
        for axis, (before, size) in enumerate(zip(padded.before, x.shape, strict=True)):
            after = whole.shape[axis] - before - size
            self.copy(padded.fill, inside.slice(axis, 0, before))
            self.copy(padded.fill, inside.slice(axis, before + size, after))
            inside = inside.slice(axis, before, size)
        self.copy(x, inside)
        self.label = outer
        return whole

    def _lower_node(self, node: Node, operands: list[Any]) -> Any:
        if not any(result.nbytes for result in as_tuple(node.result)):
            return tuple(map(self.empty, as_tuple(node.result)))
        self.label = Label(node.op.name, node.layer)
        op, first = node.op, next(iter(operands), None)
        if isinstance(first, Padded):
            takes_first_as_is = op.reads_padded and first.is_framed_in_zeros
        else:
            takes_first_as_is = op.reads_windows
        kept = 1 if takes_first_as_is else 0
        return op.lower(self, node.result, *operands[:kept], *map(self.as_region, operands[kept:]))

    @contextmanager
    def stream(self) -> Iterator[list[Step]]:
        """Collect the steps of a body. They wait for nothing outside: the step that runs them does.

        A body may never run, so nothing outside it reuses its results.
        """
        outer = self.steps, self._memo, self.last_writer
        self.steps, self._memo, self.last_writer = [], {}, {}
        yield self.steps
        self.steps, self._memo, self.last_writer = outer

    def empty(self, like: Type) -> Region:
        return Region(like.dtype, like.dims, row_major(like.dims), Buffer(like.nbytes))

    def constant(self, data: Any) -> Region:
        array = np.require(data, requirements="C")
        buffer = Buffer(array.nbytes, array)
        return Region(array.dtype.name, array.shape, row_major(array.shape), buffer)

    def memoize(self, key: object, make: Callable[[], Region]) -> Region:
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def contiguous(self, source: Region) -> Region:
        return source if source.is_contiguous else self.memoize(source, lambda: self.clone(source))

    def reshape(self, source: Region, shape: tuple[int, ...]) -> Region:
        return source.reshape(shape) or self.reshape(self.contiguous(source), shape)

    def with_contiguous_rows(self, source: Region) -> Region:
        return source if source.has_contiguous_rows else self.contiguous(source)

    def clone(self, source: Region) -> Region:
        return self.copy(source, self.empty(Type(source.dtype, source.shape)))

    def writable(self, first_operand: Region) -> Region:
        """For an operator that changes its first operand: that itself if it may, or else a copy."""
        is_expendable = self.node.inputs[0] in self.expendable
        return first_operand if is_expendable else self.clone(first_operand)

    def copy(self, source: Region, to: Region) -> Region:
        return self.fuse((), [source], to)

    def fuse(
        self, instructions: tuple[Instruction, ...], inputs: Sequence[Region], to: Region
    ) -> Region:
        """Add one step for a chain of elementwise functions and reductions."""
        if to.size:
            regions = *inputs, to
            views = [region.view for region in regions]
            # Which products and sums are fused depends on the axis that the vectors run along.
            keeps_rows = self.batch_invariant and len(instructions) > 1
            call, cost = rows_launch.prepare(
                instructions, views, regions, self.machine, keeps_rows=keeps_rows
            )
            self.add_step(call, [to], cost, explain=lambda _: "an integer was divided by zero")
        return to

    def add_step(
        self,
        call: Call,
        writes: Sequence[Region],
        cost: int,
        *,
        explain: Callable[[int], str] | None = None,
        reads: Sequence[Region] = (),
    ) -> Step:
        """Add a call whose addresses are regions, arrays, `SCRATCH`, `STEP` or `REQUEST`.

        Each request supplies the `RuntimeScalar`s that are left among its arguments. `reads` is
        needed only for regions that are not arguments.
        """
        regions = [used for used in (*call.arguments, *reads, *writes) if isinstance(used, Region)]
        buffers = list({region.buffer: None for region in regions if region.buffer.array is None})
        needs = [self.last_writer[buffer] for buffer in buffers if buffer in self.last_writer]
        step = Step(self.label._replace(explain=explain), call, needs, buffers, cost)
        for region in writes:
            self.last_writer[region.buffer] = step
        self.steps.append(step)
        return step
