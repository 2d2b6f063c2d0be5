"""A program's requests, from their ordered inputs to their named outputs."""

import copy
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from blockwright.core.caching import cached_property
from blockwright.core.errors import LayerError
from blockwright.program.definition import Definition
from blockwright.program.notes import FIRST_STAGE
from blockwright.program.unpadding import unpad
from blockwright.runtime import arguments, futures
from blockwright.runtime.cascade import run_stages
from blockwright.runtime.counters import RequestCounter
from blockwright.runtime.engine import Cancellation, Engine, RequestResults, Results
from blockwright.runtime.futures import ProgramFuture
from blockwright.runtime.plan import Timed
from blockwright.runtime.unpadded import UnpaddedRunner
from blockwright.runtime.workers import WorkerPool

if TYPE_CHECKING:
    from blockwright.exporter.on_device import DeviceEngine

Outputs = dict[str, np.ndarray]
ReadInputs = Callable[[], Sequence[Any]]
"""It gives them in the program's order. If it raises, that counts as a failed request."""


class _ProcessState:
    """What a forked child must make again, since it has none of its parent's threads."""

    def __init__(self, threads: int) -> None:
        self.process, self.counter = os.getpid(), RequestCounter()
        self.workers = WorkerPool(threads)
        self.engine = Engine(threads, self.workers.unfinished)


class RequestRunner:
    def __init__(
        self, definition: Definition, threads: int, device_engine: "DeviceEngine | None"
    ) -> None:
        self._definition, self.device_engine = definition, device_engine
        self._last_state = _ProcessState(threads)

    @property
    def state(self) -> _ProcessState:
        if self._last_state.process != os.getpid():
            self._last_state = _ProcessState(self._last_state.engine.threads)
        return self._last_state

    def _unpad(self, definition: Definition) -> UnpaddedRunner | None:
        unpadded = None if self.device_engine else unpad(definition)
        return UnpaddedRunner(definition, unpadded) if unpadded else None

    @cached_property
    def unpadded_runner(self) -> UnpaddedRunner | None:
        return self._unpad(self._definition)

    @cached_property
    def first_stage_runner(self) -> UnpaddedRunner | None:
        """None unless the program is a cascade."""
        definition = self._definition
        return self._unpad(definition.entries[FIRST_STAGE]) if definition.notes.is_cascade else None

    def run(
        self,
        definition: Definition,
        given: Sequence[Any],
        cancellation: Cancellation | None = None,
        *,
        keeps_padding: bool = True,
        timed: bool = False,
    ) -> RequestResults:
        """`definition` is the program's, or the part of it that some inputs suffice for."""
        arrays, timings = arguments.as_arrays(definition, given), list[Timed]()
        if self.device_engine is not None:
            return self.device_engine.run(definition, arrays, cancellation, timed=timed)

        def run_stage(stage: Definition, inputs: Sequence[np.ndarray]) -> Results:
            done = self._run_graph(stage, inputs, cancellation, keeps_padding, timed)
            timings.extend(done.timings)
            return done.results

        return RequestResults(run_stages(definition, arrays, run_stage), timings)

    def _run_graph(
        self,
        definition: Definition,
        arrays: Sequence[np.ndarray],
        cancellation: Cancellation | None,
        keeps_padding: bool,
        timed: bool,
    ) -> RequestResults:
        engine, options = self.state.engine, {"keeps_padding": keeps_padding, "timed": timed}
        runner, entry = None, None
        if definition is self._definition:
            runner = self.unpadded_runner
        elif definition is self._definition.entries.get(FIRST_STAGE):
            runner, entry = self.first_stage_runner, FIRST_STAGE
        if runner and (results := runner.run(engine, arrays, cancellation, **options)):
            return results
        # Only `map` drops padding, and its caller does not choose the batches.
        is_batched = definition.notes.batches and not keeps_padding
        try:
            shapes = tuple(array.shape for array in arrays)
            plan = engine.plan(definition, shapes, batch_invariant=is_batched, entry=entry)
        except (ValueError, OverflowError) as error:
            raise arguments.signature_error(ValueError, error, definition) from None
        return engine.run(plan, arrays, cancellation, timed=timed)

    def name_outputs(self, results: Sequence[np.ndarray | LayerError]) -> Outputs:
        for result in results:
            if isinstance(result, LayerError):
                raise result
        return dict(zip(self._definition.output_names, results, strict=True))  # type: ignore[arg-type]

    def call(self, read_inputs: ReadInputs) -> Outputs:
        """On the caller's thread."""
        start, counter = time.perf_counter(), self.state.counter
        try:
            given = [
                futures.as_input(value, name).result() if isinstance(value, Future) else value
                for value, name in zip(read_inputs(), self._definition.input_names, strict=True)
            ]
            outputs = self.name_outputs(self.run(self._definition, given).results)
        except Exception:
            counter.add("failed", 0)
            raise
        counter.add("served", time.perf_counter() - start)
        return outputs

    def submit(self, read_inputs: ReadInputs) -> ProgramFuture:
        """It copies the inputs."""
        began, names = time.perf_counter(), self._definition.input_names
        try:
            given = list(map(_snapshot_input, read_inputs(), names))
        except Exception:
            self.state.counter.add("failed", 0)
            raise
        return self.start(given, keeps_padding=True, began=began)

    def start(
        self, given: list[Any], *, keeps_padding: bool, began: float | None = None
    ) -> ProgramFuture:
        """For inputs that nobody will change."""
        began, state = began or time.perf_counter(), self.state
        future = ProgramFuture(self._definition.output_names)

        def serve() -> None:
            run = partial(self.run, cancellation=future._cancellation, keeps_padding=keeps_padding)
            results = [] if future.cancelled() else self._run_partially(given, run)
            has_failed = any(isinstance(result, BaseException) for result in results)
            outcome: Any = (
                "cancelled" if future.cancelled() else "failed" if has_failed else "served"
            )
            state.counter.add(outcome, time.perf_counter() - began)
            if results:
                future._finish(results)

        queue = partial(state.workers.submit, serve)
        futures.call_when_done([value for value in given if isinstance(value, Future)], queue)
        return future

    def _run_partially(self, given: list[Any], run: Callable[..., RequestResults]) -> list[Any]:
        """An array or an error for each output. A failed input fails only those that need it."""
        whole, values, failed = self._definition, [], dict[str, BaseException]()
        for name, value in zip(whole.input_names, given, strict=True):
            try:
                values.append(value.result() if isinstance(value, Future) else value)
            except (Exception, CancelledError) as error:
                failed[name] = error
        try:
            part = whole.drop_inputs(failed) if failed else whole
            results = run(part, values).results
        except Exception as error:
            return [next(iter(failed.values()), error)] * len(whole.output_names)
        outputs = dict(zip(part.output_names, results, strict=True))
        return [outputs.get(name, next(iter(failed.values()), None)) for name in whole.output_names]


def _snapshot_input(given: Any, name: str) -> Any:
    """A copy of an input, which the caller can no longer change."""
    if isinstance(given, Future):
        return futures.as_input(given, name)
    if hasattr(given, "detach"):
        return given.detach().clone()
    return given.copy() if isinstance(given, np.ndarray) else copy.deepcopy(given)
