"""From a graph whose sizes are known to kernel calls. Operators lower themselves through this."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from blockwright.cpu.common.launch import Machine, pack_call
from blockwright.cpu.fused import rows_launch
from blockwright.cpu.fused.rows import Instruction
from blockwright.jit.kernel import Kernel
from blockwright.program.graph import Graph, Node, Type, as_tuple
from blockwright.program.lower.regions import Buffer, Region, row_major
from blockwright.program.lower.steps import Label, Own, Step, Word


class Lowering:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.steps: list[Step] = []
        self.kept: list[object] = []
        """Whatever a call holds an address of."""
        self.label = Label("copy", "")
        self._made: dict[object, Region] = {}

    def graph(self, graph: Graph, inputs: Sequence[Region]) -> tuple[Region, ...]:
        outer = self.label
        outputs = graph.evaluate(inputs, self._node, lambda value: self.constant(value.array))
        self.label = outer
        return outputs

    def _node(self, node: Node, operands: list[Any]) -> Any:
        if not any(own.nbytes for own in as_tuple(node.result)):
            return tuple(map(self.empty, as_tuple(node.result)))
        self.label = Label(node.op.name, node.layer)
        return node.op.lower(self, node.result, *operands)

    @contextmanager
    def stream(self) -> Iterator[list[Step]]:
        """Collects the steps of a body, which may never run, so nothing outside reuses them."""
        outer = self.steps, self._made
        self.steps, self._made = [], {}
        yield self.steps
        self.steps, self._made = outer

    def empty(self, kind: Type) -> Region:
        return Region(kind.dtype, kind.dims, row_major(kind.dims), Buffer(kind.nbytes))

    def constant(self, given: Any) -> Region:
        array = np.require(given, requirements="C")
        self.kept.append(array)
        return Region(
            array.dtype.name, array.shape, row_major(array.shape), Buffer(array.nbytes, array)
        )

    def once(self, key: object, make: Callable[[], Region]) -> Region:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def contiguous(self, source: Region) -> Region:
        if source.is_contiguous:
            return source
        return self.once(source, lambda: self.copied(source))

    def reshaped(self, source: Region, shape: tuple[int, ...]) -> Region:
        return source.reshaped(shape) or self.reshaped(self.contiguous(source), shape)

    def with_contiguous_rows(self, source: Region) -> Region:
        return source if source.has_contiguous_rows else self.contiguous(source)

    def copied(self, source: Region) -> Region:
        return self.copy(source, self.empty(Type(source.dtype, source.shape)))

    def copy(self, source: Region, to: Region) -> Region:
        return self.rows((), [source], to)

    def rows(
        self, instructions: tuple[Instruction, ...], inputs: Sequence[Region], to: Region
    ) -> Region:
        """Run a chain of elementwise functions and reductions."""
        if to.size:
            views = [own.view for own in (*inputs, to)]
            fixed, cost = rows_launch.prepare(instructions, views, self.machine)
            explain = lambda _: "an integer was divided by zero"  # noqa: E731
            self.call(fixed, [Own.STEP, *inputs, to], [to], cost, explain=explain)
        return to

    def header(self, code: Kernel, tasks: int = 1, threads: int = 1) -> bytes:
        return pack_call(code, self.machine, tasks, min(threads, tasks), ())

    def call(
        self,
        fixed: bytes,
        words: Sequence[Word | None],
        writes: Sequence[Region],
        cost: int,
        *,
        scratch_bytes: int = 0,
        explain: Callable[[int], str] | None = None,
        reads: Sequence[Region] = (),
    ) -> Step:
        """Add a call of `fixed` and then `words`, where None is a null address.

        `reads` is needed only for what the words do not name.
        """
        regions = [own for own in (*words, *reads, *writes) if isinstance(own, Region)]
        buffers = list({own.buffer: None for own in regions if own.buffer.array is None})
        needs = [writer for buffer in buffers for writer in buffer.writers]
        call = [*np.frombuffer(fixed, np.int64).tolist(), *(word or 0 for word in words)]
        label = self.label._replace(explain=explain)
        step = Step(label, call, needs, buffers, cost, scratch_bytes)
        for region in writes:
            # It needs the earlier writers, so it stands for them.
            region.buffer.writers = [step]
        self.steps.append(step)
        return step
