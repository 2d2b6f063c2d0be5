"""Letting Ctrl-C and SIGTERM stop a job only where that loses nothing."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

Item = TypeVar("Item")

_SIGNALS = [signal.Signals[n] for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]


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

    @contextmanager
    def hold(self) -> Iterator[None]:
        with ExitStack() as stack:
            for number in _SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):  # as under nohup
                    stack.callback(signal.signal, number, signal.signal(number, self._receive))
            yield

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
