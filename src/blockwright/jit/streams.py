"""Running a list of kernel calls as one native call, with no Python in between.

A stream is a linked list of `StepRecord`s. A step whose input failed is skipped, and takes on
that failure. Branches, loops and side-by-side streams are themselves steps, whose arguments are
`StreamArguments` followed by the address of each stream's first step.
"""

import ctypes
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.jit.builder import Builder
from blockwright.jit.call import (
    CallHeader,
    Field,
    NamedAddress,
    Ptr,
    add_task_parameters,
    read_record,
)
from blockwright.jit.native_pool import address_of
from blockwright.jit.pointers import CACHE_LINE, Pointer
from blockwright.jit.scalars import i8, i32, i64
from blockwright.jit.values import Value

STEP = NamedAddress("step")
"""The `StepRecord` of the call that is given it, which a kernel needs in order to `fail`."""
REQUEST = NamedAddress("request")
"""The `RequestRecord`."""

_USUAL_STEP_BYTES = 512  # a large model's weights push the steps out of every cache
_CLOCK_WRITES = sys.version_info >= (3, 13)


class RequestRecord(NamedTuple, Generic[Field]):
    cancelled: Field
    clock: Field
    """Null, unless the steps are to be timed."""
    spare_threads: Field
    """The address of the number of threads that no request is using."""
    pool_run: Field
    run_stream: Field


class StepRecord(NamedTuple, Generic[Field]):
    """The addresses of the steps that it needs follow it, and then its call."""

    failure: Field
    """Null, or the address of the step that failed."""
    detail: Field
    started: Field
    ended: Field
    following: Field
    threads: Field
    needs: Field


class StreamArguments(NamedTuple, Generic[Field]):
    request: Ptr[Field]
    owner: Ptr[Field]
    """The step that takes on any failure in the streams."""
    flag: Ptr[Field]
    """The byte that a branch or loop tests."""


_FAILURE, _DETAIL, _STARTED, _ENDED = range(4)


def clock_address() -> int:
    """CPython's own nanosecond counter, which needs no GIL and exists on every system."""
    name = "PyTime_PerfCounterRaw" if _CLOCK_WRITES else "_PyTime_GetPerfCounter"
    return address_of(ctypes.pythonapi[name])


def fail(step: Value, detail: Value) -> None:
    """For a kernel that was given the address of its own step."""
    record = Pointer(step, i64)
    record[_FAILURE], record[_DETAIL] = step, detail


def _read_stream(k: Builder) -> tuple[Pointer, Value, StreamArguments[Value], RequestRecord[Value]]:
    arguments, task, _ = add_task_parameters(k)
    streams: StreamArguments[Value] = read_record(StreamArguments, arguments)
    return arguments, task, streams, read_record(RequestRecord, Pointer(streams.request, i64))


def _is_not_cancelled(k: Builder, streams: StreamArguments[Value]) -> Value:
    return k.atomic_load(Pointer(streams.request, i64)).equals(0)


@dataclass(frozen=True)
class RunStream:
    """Runs the stream that its task numbers."""

    clock_writes: bool = _CLOCK_WRITES
    name = "run_stream"

    def emit(self, k: Builder) -> None:
        arguments, task, streams, request = _read_stream(k)
        current = k.variable((arguments + len(StreamArguments._fields))[task])
        more = k.variable(~current.equals(0) & _is_not_cancelled(k, streams))
        with k.repeat(more):
            at = Pointer(current.get(), i64)
            step: StepRecord[Value] = read_record(StepRecord, at)
            for line in range(0, _USUAL_STEP_BYTES, CACHE_LINE):
                (Pointer(step.following, i8) + line).prefetch()
            needs, failure = at + len(StepRecord._fields), k.variable(0)
            with k.loop(step.needs, name="needs") as i:
                failure.set(Pointer(needs[i], i64)[_FAILURE].where(failure.equals(0), failure))
            at[_FAILURE] = failure.get()
            with k.when(failure.equals(0), likely=True):
                self._record_time(k, request, at + _STARTED)
                self._call(k, request, step, needs + step.needs)
                self._record_time(k, request, at + _ENDED)
            with k.when(~at[_FAILURE].equals(0), likely=False):
                Pointer(streams.owner, i64)[_FAILURE] = at[_FAILURE]
            current.set(step.following)
            more.set(~current.equals(0) & _is_not_cancelled(k, streams))

    def _call(
        self, k: Builder, request: RequestRecord[Value], step: StepRecord[Value], call: Pointer
    ) -> None:
        header: CallHeader[Value] = read_record(CallHeader, call)
        with k.when(header.tasks.equals(1)):
            arguments = (call + len(CallHeader._fields)).address
            k.call_void(Pointer(header.kernel, i8), arguments, k.index(0), k.index(0))
        with k.when(header.tasks > 1):
            spare = k.atomic_load(Pointer(request.spare_threads, i64))
            call[CallHeader._fields.index("threads")] = step.threads.at_most(spare + 1)
            k.call_void(Pointer(request.pool_run, i8), call.address)

    def _record_time(self, k: Builder, request: RequestRecord[Value], to: Pointer) -> None:
        with k.when(~request.clock.equals(0), likely=False):
            clock = Pointer(request.clock, i8)
            if self.clock_writes:
                k.call(clock, to.address, returns=k.constant(0, i32))
            else:
                to[0] = k.call(clock, returns=k.index(0))


def _read_control(
    k: Builder,
) -> tuple[StreamArguments[Value], Callable[[Value], None], Callable[[], Value]]:
    """The arguments, a function that runs one of the streams, and one that reads the flag."""
    arguments, _, streams, request = _read_stream(k)

    def run(stream: Value) -> None:
        k.call_void(Pointer(request.run_stream, i8), arguments.address, stream, k.index(0))

    return streams, run, lambda: ~Pointer(streams.flag, i8).load().equals(0)


@dataclass(frozen=True)
class Branch:
    """Runs its first stream if the flag is set, and otherwise its second."""

    name = "branch"

    def emit(self, k: Builder) -> None:
        _, run, flag = _read_control(k)
        run(k.index(0).where(flag(), 1))


@dataclass(frozen=True)
class WhileLoop:
    """Its first stream sets the flag. While it does, the second runs, and then the first again."""

    name = "loop"

    def emit(self, k: Builder) -> None:
        streams, run, flag = _read_control(k)

        def may_continue() -> Value:
            return _is_not_cancelled(k, streams) & Pointer(streams.owner, i64)[_FAILURE].equals(0)

        run(k.index(0))
        more = k.variable(may_continue() & flag())
        with k.repeat(more):
            run(k.index(1))
            with k.when(may_continue()):
                run(k.index(0))
            more.set(may_continue() & flag())
