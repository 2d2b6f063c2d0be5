"""Letting Ctrl-C and SIGTERM stop a job only where that loses nothing."""

import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeVar

Item = TypeVar("Item")

_ENDINGS = [signal.Signals[name] for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
"""How a scheduler and a closed terminal end a job."""


@contextmanager
def _handle(numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    with ExitStack() as stack:
        for number in numbers:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # as under nohup
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def interrupt_on_termination() -> Iterator[list[int]]:
    """Let SIGTERM and SIGHUP clean up as Ctrl-C does. Yields a list of those that came."""
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # a launcher may pass on a signal that its whole group got
            raise KeyboardInterrupt

    with _handle(_ENDINGS, interrupt):
        yield received


class Interrupts:
    """Signals wait, except while `iterate` waits for an item. There they are KeyboardInterrupt."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._is_open = False

    def _receive(self, number: int, frame: object) -> None:
        self.received = self.received or number
        if self._is_open:
            self._is_open = False  # so that a second one cannot stop the cleaning up
            raise KeyboardInterrupt

    def hold(self) -> AbstractContextManager[None]:
        return _handle([signal.SIGINT, *_ENDINGS], self._receive)

    def iterate(self, items: Iterator[Item]) -> Iterator[Item]:
        while True:
            try:
                self._is_open = True
                if self.received:
                    raise KeyboardInterrupt
                item = next(items)
            except StopIteration:
                return
            finally:
                self._is_open = False
            yield item
