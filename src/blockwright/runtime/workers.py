"""The threads that serve submitted requests.

`ThreadPoolExecutor.submit` takes locks in Python, so a Ctrl-C inside it can leave one held and stop
the executor for good. Here each step that the caller takes is one call into C.
"""

import _thread
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from queue import SimpleQueue

Job = Callable[[], object]

_pools: list["weakref.ref[WorkerPool]"] = []
_exiting = threading.Event()


class WorkerPool:
    """Runs jobs in order on `threads` threads, which start when needed and end with the pool."""

    def __init__(self, threads: int) -> None:
        self._jobs = SimpleQueue[Job | None]()
        self._threads, self._started, self._process = threads, 0, os.getpid()
        self.unfinished = set[Job]()
        weakref.finalize(self, self._jobs.put, None)
        _pools.append(weakref.ref(self, _pools.remove))

    def submit(self, job: Job) -> None:
        """While the interpreter exits, nothing would wait for a thread, so the job runs here."""
        if _exiting.is_set():
            job()
            return
        if self._started < min(len(self.unfinished) + 1, self._threads):
            _thread.start_new_thread(_serve, (self._jobs, self.unfinished))
            self._started += 1
        try:
            self.unfinished.add(job)
            self._jobs.put(job)
        except BaseException:
            self.unfinished.discard(job)
            raise


def _serve(jobs: SimpleQueue[Job | None], unfinished: set[Job]) -> None:
    while (job := jobs.get()) is not None:
        try:
            job()
        except BaseException:  # such as a SystemExit from a future's callback
            logging.getLogger("blockwright").exception("a request's callback failed")
        unfinished.discard(job)
        del job  # it holds the program, and so the pool
    jobs.put(None)  # for the next thread


def _finish_jobs() -> None:
    _exiting.set()
    for pool in filter(None, [reference() for reference in _pools.copy()]):
        while pool.unfinished and pool._process == os.getpid():
            time.sleep(0.005)


# As concurrent.futures does. A child of multiprocessing would not run an `atexit` function.
threading._register_atexit(_finish_jobs)  # type: ignore[attr-defined]
