"""The futures of a request and of its outputs. They work with threads and with asyncio."""

import threading
import weakref
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial, wraps
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from blockwright.runtime.engine import Cancellation

Resolved = TypeVar("Resolved")


def _recover_after_errors(method: Callable[..., Any]) -> Any:
    @wraps(method)
    def guarded(self: "_AwaitableFuture[Any]", *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except BaseException as error:
            self._recover()
            # A Ctrl-C while `Condition.wait` has let go of its lock comes out as this error.
            if str(error) == "cannot release un-acquired lock" and error.__context__:
                raise error.__context__ from None
            raise

    return guarded


class _AwaitableFuture(Future[Resolved]):
    """It is never marked as running, so that it can be cancelled until it is done."""

    if not TYPE_CHECKING:  # they keep their signatures
        add_done_callback = _recover_after_errors(Future.add_done_callback)
        cancel = _recover_after_errors(Future.cancel)
        cancelled = _recover_after_errors(Future.cancelled)
        done = _recover_after_errors(Future.done)
        exception = _recover_after_errors(Future.exception)
        result = _recover_after_errors(Future.result)
        running = _recover_after_errors(Future.running)

    def __init__(self) -> None:
        super().__init__()
        self.add_done_callback(_notify_if_cancelled)

    def __await__(self) -> Generator[Any, None, Resolved]:
        import asyncio

        return asyncio.wrap_future(self).__await__()

    def _recover(self) -> None:
        """A Ctrl-C inside `Future` can leave its lock held, and its worker would wait for good."""
        with suppress(RuntimeError):  # this thread does not hold it
            self._condition.release()

    def _settle(self, outcome: Any) -> None:
        with suppress(InvalidStateError):  # it was cancelled meanwhile
            (self.set_exception if isinstance(outcome, BaseException) else self.set_result)(outcome)


def _notify_if_cancelled(future: Future[Any]) -> None:
    # Only after this does `concurrent.futures.wait` count it as done.
    if future.cancelled():
        future.set_running_or_notify_cancel()


class ProgramFuture(_AwaitableFuture[dict[str, np.ndarray]]):
    """A request in progress, as `Program.submit` returns it.

    It is a `concurrent.futures.Future` that can also be awaited. `result()` gives the dict of
    outputs, or raises the first output's failure. `future[name]` is the future of one output. That
    is done when the request is, and fails only if its output depends on what failed.

    `cancel()` stops the request before its next kernel, even inside a loop, and so does cancelling
    every one of its outputs. Either kind of future can be an input of another request.

    Args:
        names: The names of the outputs. Only `Program.submit` needs to make one of these.
    """

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self._outputs = {name: _AwaitableFuture[np.ndarray]() for name in names}
        self._cancellation = Cancellation()
        request = weakref.ref(self)  # a cycle would keep the results until the next collection
        for output in self._outputs.values():
            output.add_done_callback(partial(_cancel_if_unwanted, request))
        self.add_done_callback(ProgramFuture._pass_on_cancellation)  # type: ignore[arg-type]

    def __getitem__(self, name: str) -> Future[np.ndarray]:
        if name not in self._outputs:
            raise KeyError(f"there is no output called {name!r}, only {', '.join(self._outputs)}")
        return self._outputs[name]

    def _recover(self) -> None:
        super()._recover()
        self._pass_on_cancellation()  # `cancel` may have been cut short before its callbacks

    def _pass_on_cancellation(self) -> None:
        if self.cancelled():
            self._cancellation.set()
            for output in self._outputs.values():
                output.cancel()

    def _expire_after(self, seconds: float) -> None:
        def expire() -> None:
            error = TimeoutError(f"the request took longer than its timeout of {seconds:g} s")
            self._finish([error] * len(self._outputs))
            self._cancellation.set()

        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        self.add_done_callback(lambda _: timer.cancel())
        timer.start()

    def _finish(self, results: Sequence[np.ndarray | BaseException]) -> None:
        for output, result in zip(self._outputs.values(), results, strict=True):
            output._settle(result)
        failure = next((result for result in results if isinstance(result, BaseException)), None)
        self._settle(failure or dict(zip(self._outputs, results, strict=True)))


def _cancel_if_unwanted(request_ref: "weakref.ref[ProgramFuture]", output: Future[Any]) -> None:
    request = request_ref() if output.cancelled() else None
    if request is not None and all(part.cancelled() for part in request._outputs.values()):
        request.cancel()


def as_input(future: Future[Any], name: str) -> Future[Any]:
    """A whole request stands for its only output, or else for the one named like the input."""
    if not isinstance(future, ProgramFuture):
        return future
    if len(future._outputs) > 1 and name not in future._outputs:
        raise TypeError(
            f"{name} is a request with the outputs {', '.join(future._outputs)}; "
            "choose one with future[name]"
        )
    return future._outputs.get(name) or next(iter(future._outputs.values()))


def call_when_done(futures: Sequence[Future[Any]], callback: Callable[[], object]) -> None:
    """No thread waits meanwhile."""
    arrivals, last = count(), len(futures)

    def arrive(_: object = None) -> None:
        if next(arrivals) == last:
            callback()

    for future in futures:
        future.add_done_callback(arrive)
    arrive()
