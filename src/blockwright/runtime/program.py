"""A loaded program, as users call it."""

import copy
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from blockwright.core.arguments import as_int
from blockwright.core.errors import LayerError
from blockwright.core.files import PathLike
from blockwright.jit.cpus import usable_cpus
from blockwright.jit.native_pool import MAX_THREADS
from blockwright.program import file, interpreter, parsing, printing
from blockwright.program.definition import Definition
from blockwright.program.graph import Type
from blockwright.program.operators import While
from blockwright.runtime import arguments, batching, futures, text
from blockwright.runtime.counters import Counters, Tally
from blockwright.runtime.engine import Cancellation, Engine, Outcome
from blockwright.runtime.futures import ProgramFuture
from blockwright.runtime.profile import Profile

Outputs = dict[str, np.ndarray]


class _Workers:
    """What a forked child must make again, since it has none of its parent's threads."""

    def __init__(self, threads: int) -> None:
        self.process, self.engine, self.tally = os.getpid(), Engine(threads), Tally()
        self.executor = ThreadPoolExecutor(threads, "blockwright")


class Program:
    """Call it with arrays, by position or by name, or with text if it carries a tokenizer.

    Any number of threads may use it at once, and they share its `threads`.
    """

    def __init__(self, definition: Definition, threads: int | None = None) -> None:
        if not isinstance(definition, Definition):
            raise TypeError("get a Program from bw.runtime.load(path) or bw.runtime.assemble(text)")
        self._asked_threads, threads = threads, usable_cpus() if threads is None else threads
        self.threads = as_int(threads, "threads", 1, MAX_THREADS)
        self._definition, self._own = definition, _Workers(self.threads)
        self._has_loops = any(isinstance(own.op, While) for own in definition.graph.all_nodes())

    @property
    def inputs(self) -> dict[str, Type]:
        """Each has a `dtype` and a `shape`, whose sizes are ints or print as their names."""
        return self._definition.inputs

    @property
    def outputs(self) -> dict[str, Type]:
        return self._definition.outputs

    @property
    def labels(self) -> tuple[str, ...]:
        """A classifier's names for its logits."""
        return self._definition.notes.labels

    @property
    def counters(self) -> Counters:
        return self._workers.tally.read()

    def __repr__(self) -> str:
        return f"Program{self._definition.signature}"

    def __reduce__(self) -> tuple[Any, ...]:
        """The weights travel too, so the receiver needs no file. It generates its own kernels."""
        return partial(assemble, threads=self._asked_threads), self.disassemble()

    @property
    def _workers(self) -> _Workers:
        if self._own.process != os.getpid():
            self._own = _Workers(self.threads)
        return self._own

    @cached_property
    def _tokenizer(self) -> text.Tokenizer:
        return text.Tokenizer(self._definition)

    def _given(self, given: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        if given and not named and all(map(text.is_text, given)):
            given = self._tokenizer.batch(*given)
        elif given and isinstance(given[0], list | tuple) and str in map(type, given[0]):
            raise TypeError("texts must all be strings, and be given alone")
        return arguments.order_arguments(self._definition, given, named)

    def _run(
        self,
        definition: Definition,
        given: Sequence[Any],
        cancellation: Cancellation | None = None,
        *,
        timed: bool = False,
    ) -> Outcome:
        arrays, engine = arguments.as_arrays(definition, given), self._workers.engine
        try:
            plan = engine.plan(definition, tuple(own.shape for own in arrays))
        except (ValueError, OverflowError) as error:
            raise arguments.signature_error(ValueError, error, definition) from None
        return engine.run(plan, arrays, cancellation, timed=timed)

    def _named(self, results: Sequence[np.ndarray | LayerError]) -> Outputs:
        for result in results:
            if isinstance(result, LayerError):
                raise result
        return dict(zip(self._definition.output_names, results, strict=True))  # type: ignore[arg-type]

    def __call__(self, /, *arrays: Any, **named: Any) -> Outputs:
        if self._has_loops and threading.current_thread() is threading.main_thread():
            # A loop may never end, and Ctrl-C reaches only a thread that is in Python.
            future = self.submit(*arrays, **named)
            try:
                return future.result()
            finally:
                future.cancel()
        start, tally = time.perf_counter(), self._workers.tally
        try:
            pairs = zip(self._given(arrays, named), self._definition.input_names, strict=True)
            given = [_held(own, n).result() if isinstance(own, Future) else own for own, n in pairs]
            outputs = self._named(self._run(self._definition, given).results)
        except Exception:
            tally.add("failed", 0)
            raise
        tally.add("served", time.perf_counter() - start)
        return outputs

    def submit(self, /, *arrays: Any, **named: Any) -> ProgramFuture:
        """Start a request. An input may be a future, and any array may be reused at once.

        Wrong names raise here. Every other failure arrives through the future.
        """
        start, workers, names = time.perf_counter(), self._workers, self._definition.input_names
        try:
            given = [_held(*own) for own in zip(self._given(arrays, named), names, strict=True)]
        except Exception:
            workers.tally.add("failed", 0)
            raise
        future = ProgramFuture(self._definition.output_names)

        def serve() -> None:
            results = [] if future.cancelled() else self._results(given, future._cancellation)
            has_failed = any(isinstance(own, BaseException) for own in results)
            end: Any = "cancelled" if future.cancelled() else "failed" if has_failed else "served"
            workers.tally.add(end, time.perf_counter() - start)
            if results:
                future._finish(results)

        def queue() -> None:
            try:
                workers.executor.submit(serve)
            except RuntimeError:  # the interpreter is exiting, and is waiting for its threads
                serve()

        futures.when_done([own for own in given if isinstance(own, Future)], queue)
        return future

    def _results(self, given: list[Any], cancellation: Cancellation) -> list[Any]:
        """An array or an error for each output. A failed input fails only those that need it."""
        whole, values, failed = self._definition, [], dict[str, BaseException]()
        for name, own in zip(whole.input_names, given, strict=True):
            try:
                values.append(own.result() if isinstance(own, Future) else own)
            except (Exception, CancelledError) as error:
                failed[name] = error
        try:
            part = whole.without(failed) if failed else whole
            results = self._run(part, values, cancellation).results
        except Exception as error:
            return [next(iter(failed.values()), error)] * len(whole.output_names)
        found = dict(zip(part.output_names, results, strict=True))
        return [found[n] if n in found else next(iter(failed.values())) for n in whole.output_names]

    def map(self, items: Iterable[Any], *, batch_size: int = 32) -> Iterator[Outputs]:
        """Each item's outputs, in order. Items of similar length are batched, and padded.

        An item is a text, a pair of texts, an array, or a tuple or dict of arrays. If one fails,
        the results before it come first, and the error gives its number, counted from 1.
        """
        as_int(batch_size, "batch_size", 1)
        if isinstance(items, str | Mapping):
            raise TypeError(
                f"items must be a list or other iterable of them, got one {type(items).__name__}"
            )
        return self._map(items, batch_size, 0)

    def _map(self, items: Iterable[Any], batch_size: int, before: int) -> Iterator[Outputs]:
        """`before` items came earlier, for the numbers in errors."""
        mapper = batching.Mapper(
            self._definition, self.submit, lambda: self._tokenizer, batch_size, before
        )
        return mapper.run(iter(items))

    def answer(self, outputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """What one item's outputs mean: a `label` and `score`, `labels`, or a `next_token`."""
        notes, first = self._definition.notes, outputs[self._definition.output_names[0]]
        if notes.task != "other" and first.ndim == self._definition.graph.outputs[0].type.rank:
            if len(first) != 1:
                raise ValueError(f"these are the outputs of {len(first)} items; give one's")
            first = first[0]
        if (
            notes.task == "next_token"
            and first.ndim == 2
            and self._definition.tokenizer is not None
        ):
            return {"next_token": self._tokenizer.token(int(first[-1].argmax()))}
        return text.answer(notes.task, notes.labels, first)

    def profile(self, /, *arrays: Any, **named: Any) -> Profile:
        """Run once to warm up, and once with each kernel timed."""
        given = self._given(arrays, named)
        self._named(self._run(self._definition, given).results)
        return Profile(self._run(self._definition, given, timed=True).timings)

    def interpret(self, /, *arrays: Any, **named: Any) -> Outputs:
        """The outputs as plain NumPy computes them, slowly, with sums in float64."""
        return self._interpreted(arrays, named, None)

    def intermediates(self, /, *arrays: Any, **named: Any) -> list[tuple[str, str, Any]]:
        """Each node's operator, layer and first result in the interpreter, in order."""
        seen: list[tuple[str, str, Any]] = []
        with suppress(LayerError):
            self._interpreted(
                arrays, named, lambda node, own: seen.append((node.op.name, node.layer, own[0]))
            )
        return seen

    def _interpreted(
        self, given: Sequence[Any], named: Mapping[str, Any], observe: Callable[..., object] | None
    ) -> Outputs:
        definition = self._definition
        arrays = arguments.as_arrays(definition, self._given(given, named))
        try:
            graph = definition.graph.bound(definition.sizes_for([own.shape for own in arrays]))
        except ValueError as error:
            raise arguments.signature_error(ValueError, error, definition) from None
        outputs = self._named(interpreter.run(graph, arrays, observe))
        return {name: np.array(own) for name, own in outputs.items()}

    def disassemble(self) -> tuple[str, Outputs]:
        """The program's text, and the tensors that it names. `assemble` takes them back."""
        return printing.as_text(self._definition)

    def save(self, path: PathLike) -> None:
        file.write(self._definition, path)


def _held(given: Any, name: str) -> Any:
    """An input that the caller can no longer change."""
    if isinstance(given, Future):
        return futures.as_input(given, name)
    if hasattr(given, "detach"):
        return given.detach().clone()
    return given.copy() if isinstance(given, np.ndarray) else copy.deepcopy(given)


def load(path: PathLike, *, threads: int | None = None) -> Program:
    """Map a `.bwx` file and verify it. `threads` is by default all that this process may use."""
    return Program(file.read(path), threads)


def assemble(
    text: str, tensors: Mapping[str, np.ndarray] | None = None, *, threads: int | None = None
) -> Program:
    """The program that this text spells, verified as a file is. It uses the tensors in place."""
    arrays = {name: np.asarray(own) for name, own in (tensors or {}).items()}
    native = {n: own.astype(own.dtype.newbyteorder("="), copy=False) for n, own in arrays.items()}
    return Program(parsing.assemble(text, native), threads)
