"""Running requests: the plans that are kept, and the threads and memory that requests share."""

import ctypes
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import NamedTuple

import numpy as np

from blockwright.core.errors import LayerError
from blockwright.cpu.common.backend import this_machine
from blockwright.jit.scratch import Scratch
from blockwright.program.definition import Definition
from blockwright.runtime.plan import Plan, StepTable, Timed

PLANS_KEPT = 256

Results = list[np.ndarray | LayerError]


class Cancellation:
    """Lets another thread stop a request before its next kernel."""

    def __init__(self) -> None:
        self._lock, self.is_set = threading.Lock(), False
        self._stop: Callable[[], None] | None = None

    def set(self) -> None:
        with self._lock:
            self.is_set = True
            if self._stop is not None:
                self._stop()

    def watch(self, stop: Callable[[], None] | None) -> None:
        with self._lock:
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
    """At most `threads` requests run at once, and each kernel also takes the threads left over."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._plans: OrderedDict[object, Plan] = OrderedDict()
        self._planning = threading.Lock()
        self._idle = [_Workspace() for _ in range(threads)]
        self._workspace_freed = threading.Condition(threading.Lock())
        self._spare = ctypes.c_int64(threads)

    @property
    def plans(self) -> int:
        return len(self._plans)

    def plan(self, definition: Definition, shapes: tuple[tuple[int, ...], ...]) -> Plan:
        key = definition.input_names, shapes
        with self._planning:
            if (plan := self._plans.get(key)) is not None:
                self._plans.move_to_end(key)
                return plan
        # Not under the lock: compiling takes a while, and other requests need not wait for it.
        graph = definition.graph.bind_sizes(definition.sizes_for(shapes))
        plan = Plan(graph, this_machine(self.threads))
        with self._planning:
            self._plans[key] = plan
            if len(self._plans) > PLANS_KEPT:
                self._plans.popitem(last=False)
        return plan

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
    ) -> RequestResults:
        """`inputs` are contiguous, and have the types that the plan was made for.

        `scalars` gives each `RuntimeScalar` in the plan its value, by name.
        """
        with self._workspace_freed:
            while not self._idle:
                self._workspace_freed.wait()
            workspace = self._idle.pop()
            self._spare.value = len(self._idle)
        try:
            outputs = [np.empty(output.dims, output.dtype) for output in plan.outputs]
            table = self._table_for(workspace, plan)
            table.prepare(
                [array.ctypes.data for array in (*inputs, *outputs)], scalars, timed=timed
            )
            if cancellation is None:
                table.run()
            else:
                cancellation.watch(table.cancel)
                table.run()
                cancellation.watch(None)
                if cancellation.is_set:
                    raise CancelledError
            failures = table.failures()
            results = [failures.get(number, array) for number, array in enumerate(outputs)]
            return RequestResults(results, table.timings() if timed else [])
        finally:
            with self._workspace_freed:
                self._idle.append(workspace)
                self._spare.value = len(self._idle)
                self._workspace_freed.notify()
