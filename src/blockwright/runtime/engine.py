"""Running requests: the plans that are kept, and the threads and memory that requests share.

Nothing here takes a lock, since a Ctrl-C or a fork could leave it held. What threads share changes
only by single calls on a dict, a list or a queue, which are atomic.
"""

import ctypes
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence, Sized
from concurrent.futures import CancelledError
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np
import numpy.ma  # or NumPy would import it during a first plan, under a lock that a fork inherits

from blockwright.core.errors import LayerError
from blockwright.cpu.common.backend import this_machine
from blockwright.jit.scratch import Scratch
from blockwright.program.definition import Definition
from blockwright.program.graph import Graph
from blockwright.runtime.plan import Plan, StepTable, Timed

PLANS_KEPT = 256
_RECHECK_SECONDS = 0.1  # in case the request that should wake this one is interrupted

Results = list[np.ndarray | LayerError]


class Cancellation:
    """Lets another thread stop a request before its next kernel."""

    def __init__(self) -> None:
        self.is_set = False
        self._stop: Callable[[], None] | None = None

    def set(self) -> None:
        self.is_set = True
        if (stop := self._stop) is not None:
            stop()

    def watch(self, stop: Callable[[], None] | None) -> None:
        """If `is_set` is false after `watch(None)`, the earlier `stop` will never be called."""
        self._stop = stop
        if self.is_set and stop is not None:
            stop()


class RequestResults(NamedTuple):
    results: Results
    timings: list[Timed]


class _Workspace:
    """The memory and tables of one running request. The memory grows to fit the largest plan."""

    def __init__(self) -> None:
        self.memory: Scratch | None = None
        self.tables: weakref.WeakKeyDictionary[Plan, StepTable] = weakref.WeakKeyDictionary()


class Engine:
    """At most `threads` requests run at once, and each kernel also takes the threads left over.

    `jobs` are the requests that have been submitted and are not finished. Each keeps a thread from
    being left over, or one that spins for a kernel would hold the core that the next job needs.
    """

    def __init__(self, threads: int, jobs: Sized = ()) -> None:
        self.threads, self._jobs = threads, jobs
        self.reserved_threads = 0
        """Kernels leave so many to the caller's own work. Requests may still take them."""
        self._plans: OrderedDict[object, Plan] = OrderedDict()
        self._idle: list[_Workspace] = []
        # In the order of their coming. The first `threads` have a slot, and any others back off.
        self._requests: dict[object, None] = {}
        self._wake_ups = SimpleQueue[None]()
        self._spare = ctypes.c_int64(threads)

    @property
    def plans(self) -> int:
        return len(self._plans)

    def plan(
        self,
        definition: Definition,
        shapes: tuple[tuple[int, ...], ...],
        *,
        batch_invariant: bool = False,
        entry: str | None = None,
    ) -> Plan:
        """`entry` names a definition that has the same inputs as the main one."""

        def make() -> Plan:
            graph = definition.graph.bind_sizes(definition.sizes_for(shapes))
            return Plan(graph, this_machine(self.threads), batch_invariant=batch_invariant)

        return self._find_plan((entry, definition.input_names, shapes, batch_invariant), make)

    def entry_plan(self, entry: Definition, shapes: tuple[tuple[int, ...], ...]) -> Plan:
        """A sequence's results must not depend on which others share its call."""

        def make() -> Plan:
            graph, machine = (
                entry.graph.bind_sizes(entry.sizes_for(shapes)),
                this_machine(self.threads),
            )
            return Plan(graph, machine, batch_invariant=True, state=len(entry.state))

        return self._find_plan((entry.graph, shapes), make)

    def unpadded_plan(self, graph: Graph, sizes: Mapping[str, int]) -> Plan:
        def make() -> Plan:
            return Plan(graph.bind_sizes(sizes), this_machine(self.threads), batch_invariant=True)

        return self._find_plan((graph, *sizes.values()), make)

    def _find_plan(self, key: object, make: Callable[[], Plan]) -> Plan:
        with suppress(KeyError):
            self._plans.move_to_end(key)
            return self._plans[key]
        plan = self._plans[key] = make()
        while len(self._plans) > PLANS_KEPT:
            self._plans.popitem(last=False)
        return plan

    def _take_slot(self, request: object) -> None:
        while True:
            self._requests[request] = None
            if list(self._requests).index(request) < self.threads:
                break
            del self._requests[request]
            with suppress(Empty):
                self._wake_ups.get(timeout=_RECHECK_SECONDS)
        self._count_spare_threads()

    def _offer_slot(self) -> None:
        self._count_spare_threads(ending_jobs=1)
        if self._wake_ups.qsize() < self.threads:
            self._wake_ups.put(None)

    def _count_spare_threads(self, ending_jobs: int = 0) -> None:
        def count() -> int:
            busy = max(len(self._requests), len(self._jobs) - ending_jobs)
            return max(self.threads - self.reserved_threads - busy, 0)

        # It checks again, since another thread may have stored a newer count meanwhile.
        while self._spare.value != (spare := count()):
            self._spare.value = spare

    def _table_for(self, workspace: _Workspace, plan: Plan) -> StepTable:
        if workspace.memory is None or workspace.memory.size < plan.workspace_bytes:
            workspace.tables.clear()
            workspace.memory = None  # freed before the next is taken
            workspace.memory = Scratch(plan.workspace_bytes)
        table = workspace.tables.get(plan)
        if table is None:
            spare = ctypes.addressof(self._spare)
            table = workspace.tables[plan] = StepTable(
                weakref.proxy(plan), workspace.memory.address, spare
            )
        return table

    def run(
        self,
        plan: Plan,
        inputs: Sequence[np.ndarray],
        cancellation: Cancellation | None = None,
        *,
        scalars: Mapping[str, float] | None = None,
        timed: bool = False,
        state: Sequence[int] = (),
    ) -> RequestResults:
        """`inputs` are contiguous, and have the types that the plan was made for.

        `state` has the addresses of the buffers that follow them.
        `scalars` gives each `RuntimeScalar` in the plan its value, by name. After the outputs come
        the errors of any buffers of state that could not be written.
        """
        request = object()
        try:
            self._take_slot(request)
            results = self._run_in_slot(plan, inputs, cancellation, scalars, timed, state)
            del self._requests[request]
        except BaseException:
            # It comes first, since even a second Ctrl-C is not seen until a call has returned.
            self._requests.pop(request, None)
            raise
        finally:
            self._offer_slot()
        return results

    def _run_in_slot(
        self,
        plan: Plan,
        inputs: Sequence[np.ndarray],
        cancellation: Cancellation | None,
        scalars: Mapping[str, float] | None,
        timed: bool,
        state: Sequence[int],
    ) -> RequestResults:
        """After an exception its workspace is dropped, since a late `cancel` may still reach it."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace()
        outputs = [np.empty(output.dims, output.dtype) for output in plan.outputs]
        table = self._table_for(workspace, plan)
        given, made = ([array.ctypes.data for array in side] for side in (inputs, outputs))
        table.prepare([*given, *state, *made], scalars, timed=timed)
        if cancellation is None:
            table.run()
        else:
            cancellation.watch(table.cancel)
            table.run()
            cancellation.watch(None)
            if cancellation.is_set:
                raise CancelledError
        failures, timings = table.failures(), table.timings() if timed else []
        self._idle.append(workspace)
        results = [failures.get(number, array) for number, array in enumerate(outputs)]
        results += [error for number, error in failures.items() if number >= len(outputs)]
        return RequestResults(results, timings)
