"""A program made ready for one set of sizes: a table of steps that one native call runs."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from blockwright.core.errors import LayerError
from blockwright.core.integers import round_up
from blockwright.cpu.common.launch import Machine
from blockwright.jit import native_pool, streams
from blockwright.jit.call import SCRATCH, Address, Argument, Call, RuntimeScalar, encode_constant
from blockwright.jit.scalars import f64
from blockwright.program.graph import MAX_ARENA_BYTES, Graph, Type, require
from blockwright.program.lower import arena
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.lower.steps import Label, Step
from blockwright.program.lower.streams import assign_streams

REQUEST_WORDS = streams.RequestRecord(*range(len(streams.RequestRecord._fields)))
_STEP = streams.StepRecord(*range(len(streams.StepRecord._fields)))
ROOT = len(REQUEST_WORDS)
ANY_FAILURE = ROOT + 4  # after the root's arguments, standing for its owner
_PAGE = 4096


class Timed(NamedTuple):
    """When one kernel of a profiled request ran.

    A branch or loop spans the kernels of its bodies, which are listed too. A kernel inside a loop
    is listed once, with the times of its last run.

    Attributes:
        operator: The name of the program's operator that the kernel belongs to, such as "linear".
        layer: The name of the model's layer that the operator came from, or "" if there is none.
        stream: Which of the streams that run side by side it was in, or 0 outside any.
        started, ended: Seconds on the clock of `time.perf_counter`.
    """

    operator: str
    layer: str
    stream: int
    started: float
    ended: float


class Relocations(NamedTuple):
    """The positions of a template's words that hold addresses, by what those point into."""

    table: list[int]
    workspace: list[int]
    """These two are offsets, to which the start must be added."""
    arrays: dict[int, list[tuple[int, int]]]
    """By the number of a request's array: each position, with its offset."""
    constants: list[tuple[int, np.ndarray]]
    calls: list[int]
    """Where each `CallHeader` begins."""


class _LinkedStep(NamedTuple):
    label: Label
    stream: int


def _write_back(lowering: Lowering, new: Region, old: Region) -> Step | None:
    """Put a buffer's new value in its place, once all that read the old one have run."""
    if new != old and old.size:
        readers = [step for step in lowering.steps if old.buffer in step.buffers]
        lowering.copy(new, old)
        lowering.steps[-1].needs += readers
    return lowering.last_writer.get(old.buffer)


def _lower_program(
    graph: Graph, lowering: Lowering, state: int
) -> tuple[list[Step], list[Step | None]]:
    """The steps, and the one that finishes each output. An output with no elements has none."""
    machine, kept = lowering.machine, len(graph.outputs) - state
    inputs = [lowering.empty(value.type) for value in graph.inputs]
    for number, region in enumerate(inputs):
        region.buffer.external = number
    buffers = graph.inputs[len(inputs) - state :]
    lowering.expendable = {value for value in buffers if len(graph.users.get(value, ())) == 1}
    writers: list[Step | None] = []
    results = lowering.lower_graph(graph, inputs)
    for value, region in zip(graph.outputs[:kept], results, strict=False):
        buffer = region.buffer
        if not (buffer.is_in_arena and region.is_contiguous and buffer.size == value.type.nbytes):
            lowering.label = Label("copy", value.node.layer if value.node else "")
            region = lowering.clone(region)
        # The kernel that makes an output writes straight into the caller's array.
        region.buffer.external = len(inputs) + len(writers)
        writers.append(lowering.last_writer.get(region.buffer))
    lowering.label, olds = Label("copy", ""), inputs[len(inputs) - state :]
    # A new value may be a view of any of the old ones.
    news = [
        new if new == old or new.buffer.external is None else lowering.clone(new)
        for new, old in zip(results[kept:], olds, strict=True)
    ]
    writers += [_write_back(lowering, *pair) for pair in zip(news, olds, strict=True)]

    def fork(chains: list[list[Step]]) -> Step:
        header = machine.load_kernel(streams.RunStream(), len(chains), len(chains))
        call = Call(header, streams.StreamArguments[Argument](streams.REQUEST, streams.STEP, None))
        return Step(Label("streams", ""), call, [], [], 0, chains, side_by_side=True)

    return assign_streams(lowering.steps, machine.threads, fork), writers


class Plan:
    """A template of the table, with relative addresses, that every request at these sizes shares.

    The table begins with the `RequestRecord` and the arguments of the root stream. The steps
    follow, as `jit/streams.py` describes.

    The graph's last `state` inputs are overwritten by its last `state` outputs.
    """

    def __init__(
        self, graph: Graph, machine: Machine, *, batch_invariant: bool = False, state: int = 0
    ) -> None:
        lowering = Lowering(machine, batch_invariant=batch_invariant)
        steps, writers = _lower_program(graph, lowering, state)
        self.outputs: list[Type] = [y.type for y in graph.outputs[: len(graph.outputs) - state]]
        self._entry_point = machine.load_kernel(streams.RunStream()).kernel
        self._run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(self._entry_point)
        self._offsets, self.arena_bytes = arena.place_buffers(steps)

        self._words: list[int] = [0] * ROOT
        self.relocations = Relocations([], [], {}, [], [])
        self._in_scratch: list[tuple[int, int]] = []
        self._scalars: list[tuple[int, RuntimeScalar]] = []
        self._scratch: dict[int, int] = {}
        self._positions: dict[Step, int] = {}
        self._by_content: dict[object, np.ndarray] = {}
        self._linked: dict[int, _LinkedStep] = {}
        self._append_pointer(0)
        self._append_pointer(ANY_FAILURE)
        self._words += [0, 0, 0]
        self._link(steps, ROOT + 3, 0)
        self._writers = {
            number: self._positions[step] for number, step in enumerate(writers) if step
        }
        self._finish_table()
        del self._positions, self._by_content, self._offsets, self._words
        needed = self.workspace_bytes + sum(output.nbytes for output in self.outputs)
        require(
            needed <= MAX_ARENA_BYTES,
            f"it needs {needed:,} bytes; the limit is {MAX_ARENA_BYTES:,}",
        )

    def _append_pointer(self, target: int) -> None:
        self.relocations.table.append(len(self._words))
        self._words.append(8 * target)

    def _link(self, steps: Sequence[Step], pointer: int, stream: int) -> None:
        """Append a stream, and write the address of its first step at `pointer`."""
        words = self._words
        for step in steps:
            at = self._positions[step] = len(words)
            self._linked[at] = _LinkedStep(step.label, stream)
            self._scratch[stream] = max(self._scratch.get(stream, 0), step.call.scratch_bytes)
            self.relocations.table.append(pointer)
            words[pointer], pointer = 8 * at, at + _STEP.following
            words += streams.StepRecord(0, 0, 0, 0, 0, step.call.header.threads, len(step.needs))
            for needed in step.needs:
                self._append_pointer(self._positions[needed])
            self.relocations.calls.append(len(words))
            words += step.call.header
            for argument in step.call.arguments:
                self._append(argument, at, stream)
            firsts = len(words)
            words += [0] * len(step.streams)
            for number, inner in enumerate(step.streams):
                self._link(inner, firsts + number, number if step.side_by_side else stream)

    def _append(self, argument: Argument, step: int, stream: int) -> None:
        position, word = len(self._words), 0
        if isinstance(argument, int):
            word = argument
        elif isinstance(argument, Region):
            word = self._locate(argument, position)
        elif isinstance(argument, RuntimeScalar):
            if argument.type is not f64 and argument.bounds is None:
                raise TypeError(f"the scalar {argument.name!r} has no bounds to check requests by")
            self._scalars.append((position, argument))
        elif not isinstance(argument, Address):
            word = encode_constant(
                self._keep(argument, position) if isinstance(argument, np.ndarray) else argument
            )
        elif argument == SCRATCH:
            self._in_scratch.append((position, stream))
        elif argument in (streams.STEP, streams.REQUEST):
            self.relocations.table.append(position)
            word = 8 * step if argument == streams.STEP else 0
        else:
            raise TypeError(f"{argument} is not bound to a region")
        self._words.append(word)

    def _keep(self, array: np.ndarray, position: int) -> np.ndarray:
        """Layers of one shape then share their small tables, which so stay in the cache."""
        if array.nbytes <= _PAGE:
            array = self._by_content.setdefault((array.dtype, array.tobytes()), array)
        self.relocations.constants.append((position, array))
        return array

    def _locate(self, region: Region, position: int) -> int:
        """The word for a region's address. What must be added to it later is recorded."""
        buffer = region.buffer
        if buffer.array is not None:
            self.relocations.constants.append((position, buffer.array))
            return buffer.array.ctypes.data + region.offset
        if buffer.external is not None:
            self.relocations.arrays.setdefault(buffer.external, []).append(
                (position, region.offset)
            )
            return 0
        self.relocations.workspace.append(position)
        return self._offsets[buffer] + region.offset

    def _finish_table(self) -> None:
        """The workspace holds each stream's scratch, and then the arena."""
        starts, end = {}, 0
        for stream, size in self._scratch.items():
            starts[stream], end = end, end + round_up(size, _PAGE)
        self.workspace_bytes = end + self.arena_bytes
        self.template = np.array(self._words, np.int64)
        self.template[self.relocations.workspace] += end
        for position, stream in self._in_scratch:
            self.template[position] = starts[stream]
            self.relocations.workspace.append(position)
        self.template[REQUEST_WORDS.run_stream] = self._entry_point


class StepTable:
    """A plan's table at its final addresses, for one workspace and so one request at a time."""

    def __init__(self, plan: Plan, workspace: int, spare_threads: int) -> None:
        self._plan, self.workspace = plan, workspace
        self._array = words = plan.template.copy()
        self._address = words.ctypes.data
        words[plan.relocations.table] += self._address
        words[plan.relocations.workspace] += workspace
        words[REQUEST_WORDS.spare_threads] = spare_threads
        words[REQUEST_WORDS.pool_run] = native_pool.shared_pool().entry_point
        self._words = words.data
        self._addresses: dict[int, int] = {}
        """Those of the last request's arrays. A state's do not change."""

    def prepare(
        self, addresses: Sequence[int], scalars: Mapping[str, float] | None, *, timed: bool
    ) -> None:
        """Fill in one request's inputs and outputs, and its run-time scalars."""
        words = self._words
        if self._plan._scalars:
            for position, scalar in self._plan._scalars:
                words[position] = scalar.encode(scalars or {})
        for number, places in self._plan.relocations.arrays.items():
            if (address := addresses[number]) != self._addresses.get(number):
                self._addresses[number] = address
                for position, offset in places:
                    words[position] = address + offset
        words[REQUEST_WORDS.cancelled] = words[ANY_FAILURE] = 0
        words[REQUEST_WORDS.clock] = streams.clock_address() if timed else 0
        for at in self._plan._linked if timed else ():
            words[at + _STEP.ended] = 0

    def run(self) -> None:
        self._plan._run(self._address + 8 * ROOT, 0, 0)

    def cancel(self) -> None:
        self._words[REQUEST_WORDS.cancelled] = 1

    def failures(self) -> Mapping[int, LayerError]:
        """By output number."""
        errors: dict[int, LayerError] = {}
        for number, at in self._plan._writers.items() if self._words[ANY_FAILURE] else ():
            if failed := self._words[at + _STEP.failure]:
                origin = (failed - self._address) // 8
                _, layer, explain = self._plan._linked[origin].label
                assert explain is not None
                errors[number] = LayerError(layer, explain(self._words[origin + _STEP.detail]))
        return errors

    def timings(self) -> list[Timed]:
        return [
            Timed(
                *label[:2],
                stream,
                *(self._words[at + i] / 1e9 for i in (_STEP.started, _STEP.ended)),
            )
            for at, (label, stream) in self._plan._linked.items()
            if self._words[at + _STEP.ended]
        ]
