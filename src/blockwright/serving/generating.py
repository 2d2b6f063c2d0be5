"""One thread that steps a model's running batch, and hands each client its text as it comes."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from blockwright.runtime.generating.scheduler import Scheduler
from blockwright.tasks.generator import Generation, GenerationRequest

Event = tuple[int, str | Generation]
"""Which of a client's requests it is about, and a piece of its text or, last of all, its result."""


class _Listener(NamedTuple):
    number: int
    events: "asyncio.Queue[Event | Exception]"
    wants_pieces: bool


def _deliver(news: Sequence[tuple[_Listener, str | Generation | Exception]]) -> None:
    for (number, events, _), what in news:
        events.put_nowait(what if isinstance(what, Exception) else (number, what))


class GenerationLoop:
    """The thread runs only while there are requests."""

    def __init__(self, scheduler: Scheduler, on_result: Callable[[Generation], object]) -> None:
        self._scheduler, self._on_result = scheduler, on_result
        self._listeners: dict[GenerationRequest, _Listener] = {}
        self._lock, self._is_running = threading.Lock(), False

    def start(
        self, requests: Sequence[GenerationRequest], on_end: ExitStack, *, wants_pieces: bool
    ) -> AsyncIterator[Event]:
        """`on_end` cancels them."""
        events = asyncio.Queue[Event | Exception]()
        for request in requests:
            on_end.callback(request.close)
            request.start()
        with self._lock:
            for number, request in enumerate(requests):
                self._listeners[request] = _Listener(number, events, wants_pieces)
            if not self._is_running:
                loop = asyncio.get_running_loop()
                threading.Thread(target=self._run, args=[loop], daemon=True).start()
                self._is_running = True

        async def listen() -> AsyncIterator[Event]:
            unfinished = len(requests)
            while unfinished:
                if isinstance(event := await events.get(), Exception):
                    raise event
                unfinished -= isinstance(event[1], Generation)
                yield event

        return listen()

    def _collect(
        self, request: GenerationRequest, fault: Exception | None
    ) -> list[str | Generation | Exception]:
        """What is new of a request. One that has ended is forgotten."""
        listener, ending = self._listeners[request], list[Generation | Exception]()
        if fault or request.has_ended:
            del self._listeners[request]
            try:
                ending.append(outcome := fault or request.result())
                if isinstance(outcome, Generation):
                    self._on_result(outcome)
            except Exception as error:
                ending.append(error)
            request.close()
        text = "".join(request.take_pieces()) if listener.wants_pieces else ""
        return [*[text] * bool(text), *ending]

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            fault = None
            try:
                self._scheduler.step_or_wait()
            except Exception as error:
                fault = error
            with self._lock:
                listeners = list(self._listeners.items())
                if not listeners:
                    self._is_running = False
                    return
            news = [(to, what) for one, to in listeners for what in self._collect(one, fault)]
            if news and not loop.is_closed():
                loop.call_soon_threadsafe(_deliver, news)
