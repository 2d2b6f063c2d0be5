"""A program made ready for one set of sizes: a table of steps that one native call runs."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from blockwright.core.errors import LayerError
from blockwright.core.integers import round_up
from blockwright.cpu.common.launch import Machine
from blockwright.jit import kernel, native_pool, streams
from blockwright.program.graph import MAX_ARENA_BYTES, Graph, Type, require
from blockwright.program.lower import arena
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.lower.steps import Label, Own, Step, Word
from blockwright.program.lower.streams import assign_streams

_REQUEST = streams.RequestRecord(*range(len(streams.RequestRecord._fields)))
_STEP = streams.StepRecord(*range(len(streams.StepRecord._fields)))
_ROOT = len(_REQUEST)
_ANY_FAILURE = _ROOT + 4  # after the root's arguments, standing for its owner
_PAGE = 4096


class Timed(NamedTuple):
    """One kernel's last run, in seconds on `time.perf_counter`'s clock."""

    operator: str
    layer: str
    stream: int
    started: float
    ended: float


class _Placed(NamedTuple):
    label: Label
    stream: int


def _lowered(graph: Graph, machine: Machine) -> tuple[Lowering, list[Step], list[Region]]:
    lowering = Lowering(machine)
    inputs = [lowering.empty(own.type) for own in graph.inputs]
    for number, region in enumerate(inputs):
        region.buffer.external = number
    outputs: list[Region] = []
    for value, region in zip(graph.outputs, lowering.graph(graph, inputs), strict=True):
        buffer = region.buffer
        if not (buffer.is_in_arena and region.is_contiguous and buffer.size == value.type.nbytes):
            lowering.label = Label("copy", value.node.layer if value.node else "")
            region = lowering.copied(region)
        # The kernel that makes an output writes straight into the caller's array.
        region.buffer.external = len(inputs) + len(outputs)
        outputs.append(region)

    def together(runs: list[list[Step]]) -> Step:
        lowering.label = Label("streams", "")
        with lowering.stream():
            header = lowering.header(streams.RunStream(), len(runs), len(runs))
            step = lowering.call(header, streams.Streams[Word](Own.REQUEST, Own.STEP, 0), (), 0)
        step.streams, step.side_by_side = runs, True
        return step

    return lowering, assign_streams(lowering.steps, machine.threads, together), outputs


class Plan:
    """The table begins with the request and the root's arguments. Addresses in it are relative."""

    def __init__(self, graph: Graph, machine: Machine) -> None:
        lowering, steps, outputs = _lowered(graph, machine)
        self.outputs: list[Type] = [own.type for own in graph.outputs]
        self._kept = lowering.kept
        self._entry = kernel.load(streams.RunStream(), machine.target)
        self._run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(self._entry)
        self._offsets, self.arena_bytes = arena.place(steps)

        self._words: list[int] = [0] * _ROOT
        self._in_table: list[int] = []
        self._in_arena: list[int] = []
        self._in_scratch: list[tuple[int, int]] = []
        self._in_arrays: list[tuple[int, int, int]] = []
        self._scratch: dict[int, int] = {}
        self._at: dict[Step, int] = {}
        self._placed: dict[int, _Placed] = {}
        self._point(0)
        self._point(_ANY_FAILURE)
        self._words += [0, 0, 0]
        self._link(steps, _ROOT + 3, 0)
        self._makers = [[self._at[step] for step in own.buffer.writers] for own in outputs]
        self._finish_table()
        del self._at, self._offsets, self._words
        needed = self.workspace_bytes + sum(own.nbytes for own in self.outputs)
        require(
            needed <= MAX_ARENA_BYTES,
            f"it needs {needed:,} bytes; the limit is {MAX_ARENA_BYTES:,}",
        )

    def _point(self, target: int) -> None:
        self._in_table.append(len(self._words))
        self._words.append(8 * target)

    def _link(self, steps: Sequence[Step], pointer: int, stream: int) -> None:
        """Append a stream, and write the address of its first step at `pointer`."""
        words = self._words
        for step in steps:
            at = self._at[step] = len(words)
            self._placed[at] = _Placed(step.label, stream)
            self._scratch[stream] = max(self._scratch.get(stream, 0), step.scratch_bytes)
            self._in_table.append(pointer)
            words[pointer], pointer = 8 * at, at + _STEP.following
            words += streams.StepRecord(0, 0, 0, 0, 0, step.threads, len(step.needs))
            for needed in step.needs:
                self._point(self._at[needed])
            for word in step.call:
                self._append(word, at, stream)
            firsts = len(words)
            words += [0] * len(step.streams)
            for number, own in enumerate(step.streams):
                self._link(own, firsts + number, number if step.side_by_side else stream)

    def _append(self, word: Word, step: int, stream: int) -> None:
        position = len(self._words)
        if isinstance(word, int):
            self._words.append(word)
        elif word is Own.SCRATCH:
            self._in_scratch.append((position, stream))
            self._words.append(0)
        elif isinstance(word, Own):
            self._point(step if word is Own.STEP else 0)
        elif word.buffer.array is not None:
            self._words.append(word.buffer.array.ctypes.data + word.offset)
        elif word.buffer.external is not None:
            self._in_arrays.append((position, word.buffer.external, word.offset))
            self._words.append(0)
        else:
            self._in_arena.append(position)
            self._words.append(self._offsets[word.buffer] + word.offset)

    def _finish_table(self) -> None:
        """The workspace holds each stream's scratch, and then the arena."""
        starts, end = {}, 0
        for stream, size in self._scratch.items():
            starts[stream], end = end, end + round_up(size, _PAGE)
        self.workspace_bytes = end + self.arena_bytes
        self.template = np.array(self._words, np.int64)
        self.template[self._in_arena] += end
        for position, stream in self._in_scratch:
            self.template[position] = starts[stream]
        self.template[_REQUEST.pool_run] = native_pool.shared_pool().entry
        self.template[_REQUEST.run_stream] = self._entry


class Table:
    """A plan's table at its final addresses, for one workspace and so one request at a time."""

    def __init__(self, plan: Plan, workspace: int, spare_threads: int) -> None:
        self._plan, self.workspace = plan, workspace
        self._array = words = plan.template.copy()
        self._address = words.ctypes.data
        words[plan._in_table] += self._address
        words[plan._in_arena + [position for position, _ in plan._in_scratch]] += workspace
        words[_REQUEST.spare_threads] = spare_threads
        self._words = words.data

    def prepare(self, addresses: Sequence[int], *, timed: bool) -> None:
        words = self._words
        for position, number, offset in self._plan._in_arrays:
            words[position] = addresses[number] + offset
        words[_REQUEST.cancelled] = words[_ANY_FAILURE] = 0
        words[_REQUEST.clock] = streams.clock_address() if timed else 0
        for at in self._plan._placed if timed else ():
            words[at + _STEP.ended] = 0

    def run(self) -> None:
        self._plan._run(self._address + 8 * _ROOT, 0, 0)

    def cancel(self) -> None:
        self._words[_REQUEST.cancelled] = 1

    def failures(self) -> Mapping[int, LayerError]:
        """By output number."""
        found: dict[int, LayerError] = {}
        for number, makers in enumerate(self._plan._makers) if self._words[_ANY_FAILURE] else ():
            for failed in filter(None, (self._words[at + _STEP.failure] for at in makers)):
                origin = (failed - self._address) // 8
                _, layer, explain = self._plan._placed[origin].label
                assert explain is not None
                found[number] = LayerError(layer, explain(self._words[origin + _STEP.detail]))
        return found

    def timings(self) -> list[Timed]:
        """A branch or loop spans the kernels of its bodies, which are listed too."""
        return [
            Timed(
                *label[:2],
                stream,
                *(self._words[at + i] / 1e9 for i in (_STEP.started, _STEP.ended)),
            )
            for at, (label, stream) in self._plan._placed.items()
            if self._words[at + _STEP.ended]
        ]
