"""Batching the items of many callers at once, as a server must.

An idle queue starts a batch at once. Requests take turns to fill one, an item each, so a short
request gets in beside a long one. Every other place goes to the oldest request. By turns alone,
requests of one size would all end together, and answering them would stall the server.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial

import numpy as np

from blockwright.runtime.batching import BatchMapper, QueuedItem, add_item_number
from blockwright.runtime.engine import Engine
from blockwright.runtime.futures import ProgramFuture

_PADDED_BATCH_TOKENS = 1024
_BYTES_IN_A_TOKEN = 4096  # for items that have no tokens, such as pictures
# With requests that run quicker, reading and answering them keeps much of a core busy.
_QUICK_REQUEST_SECONDS = 0.003


def count_tokens(item: QueuedItem) -> int:
    rows, length, *_, nbytes = item.sizes
    return rows * length or nbytes // _BYTES_IN_A_TOKEN + 1


class QueuedRequest(Future[list[dict[str, np.ndarray]]]):
    """It gives each item's outputs, and can be cancelled until then."""

    def __init__(self, items: Sequence[QueuedItem]) -> None:
        super().__init__()
        self.waiting, self.unfinished = deque(items), len(items)
        self.outputs: list[dict[str, np.ndarray]] = [{}] * len(items)
        for number, item in enumerate(items, 1):
            item.number = number

    def wants_turn(self) -> bool:
        return bool(self.waiting) and not self.done()

    def finish_item(self, item: QueuedItem, outcome: dict[str, np.ndarray] | Exception) -> None:
        with suppress(InvalidStateError):  # it was cancelled, or another item failed
            if isinstance(outcome, Exception):
                self.set_exception(add_item_number(outcome, item.number))
                return
            self.outputs[item.number - 1], self.unfinished = outcome, self.unfinished - 1
            if not self.unfinished:
                self.set_result(self.outputs)


_Batch = dict[QueuedItem, QueuedRequest]


class BatchQueue:
    """It has no thread. Callers start batches, and so does the end of each batch.

    `on_batch` is told each one's items and tokens.
    """

    def __init__(
        self,
        mapper: BatchMapper,
        engine: Engine,
        on_batch: Callable[[int, int], object] = lambda items, tokens: None,
    ) -> None:
        self.mapper, self._engine, self._on_batch = mapper, engine, on_batch
        self.batch_tokens = mapper.most_tokens or _PADDED_BATCH_TOKENS
        self._lock, self._turns = threading.RLock(), deque[QueuedRequest]()
        self._by_arrival: dict[QueuedRequest, None] = {}
        self._running: dict[ProgramFuture, _Batch] = {}

    def submit(self, items: Sequence[QueuedItem]) -> QueuedRequest:
        """The items are from the mapper's `prepare_item`."""
        request = QueuedRequest(items)
        if not items:
            request.set_result([])
        request.add_done_callback(self._stop_unwanted)
        with self._lock:
            self._turns.append(request)
            self._by_arrival[request] = None
            self._start_batches()
        return request

    def _take_turns(self) -> _Batch:
        taken, room = dict[QueuedItem, QueuedRequest](), self.batch_tokens
        while self._turns and len(taken) < self.mapper.batch_size:
            if not (request := self._turns[0]).wants_turn():
                del self._by_arrival[self._turns.popleft()]
                continue
            if is_for_oldest := len(taken) % 2:
                request = next(filter(QueuedRequest.wants_turn, self._by_arrival), request)
            if (room := room - count_tokens(request.waiting[0])) < 0 and taken:
                break
            taken[request.waiting.popleft()] = request
            if not is_for_oldest:
                self._turns.rotate(-1)
        return taken

    def _is_worth_starting(self) -> bool:
        """Each batch reads all the weights, so a few items wait for a short batch to end."""
        if not self._running or len(self._running) >= self._engine.threads:
            return not self._running
        running = sum(count_tokens(item) for batch in self._running.values() for item in batch)
        tokens = 0
        for count, item in enumerate((x for request in self._turns for x in request.waiting), 1):
            tokens += count_tokens(item)
            if 2 * tokens >= self.batch_tokens or 2 * count >= self.mapper.batch_size:
                return True
        return running > self.batch_tokens

    def _start_batches(self) -> None:
        while self._is_worth_starting() and (taken := self._take_turns()):
            for items in self.mapper.group_into_batches(list(taken)):
                self._start({item: taken[item] for item in items})

    def _start(self, batch: _Batch) -> None:
        self._on_batch(len(batch), sum(map(count_tokens, batch)))
        try:
            future = self.mapper.submit_batch(list(batch))
        except MemoryError as error:
            for item, request in batch.items():
                request.finish_item(item, error)
            return
        self._running[future] = batch
        future.add_done_callback(partial(self._finish, batch, time.perf_counter()))

    def _finish(self, batch: _Batch, began: float, future: Future[dict[str, np.ndarray]]) -> None:
        requests, seconds = len(set(batch.values())), time.perf_counter() - began
        with self._lock:
            del self._running[future]  # type: ignore[arg-type]
            are_quick = requests > 1 and seconds < requests * _QUICK_REQUEST_SECONDS
            self._engine.reserved_threads = int(are_quick)
            wanted = {item: request for item, request in batch.items() if not request.done()}
            error = future.exception() if wanted else None
            for item, request in wanted.items():
                if error is None:
                    request.finish_item(item, self.mapper.cut_result(item, future.result()))
                elif len(batch) > 1:  # alone, since the fault may be another's
                    self._start({item: request})
                else:
                    request.finish_item(item, error)  # type: ignore[arg-type]
            self._start_batches()

    def _stop_unwanted(self, ended: Future[list[dict[str, np.ndarray]]]) -> None:
        if ended.cancelled() or ended.exception():
            with self._lock:
                for future, batch in list(self._running.items()):
                    if all(request.done() for request in batch.values()):
                        future.cancel()
