"""The threads that prepare requests, and that wait for a pipeline's model."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


class Workers:
    """A request waits for one in its own task, so one that is cancelled leaves nothing queued."""

    def __init__(self, count: int) -> None:
        self._threads, self._idle = ThreadPoolExecutor(count), asyncio.Semaphore(count)

    def _release(self, ended: "asyncio.Future[Any]") -> None:
        self._idle.release()
        if not ended.cancelled():
            ended.exception()  # or asyncio would log one that nobody waits for, with its text

    async def run(self, work: Callable[[], Result]) -> Result:
        await self._idle.acquire()
        running = asyncio.get_running_loop().run_in_executor(self._threads, work)
        running.add_done_callback(self._release)
        return await asyncio.shield(running)
