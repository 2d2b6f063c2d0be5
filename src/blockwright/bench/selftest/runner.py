"""Sharing the cases out among worker processes, whose crash or hang costs only one case."""

import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from blockwright.bench.job import BenchmarkJob
from blockwright.bench.machine import topology
from blockwright.bench.results import Finding, Problem, format_count
from blockwright.bench.selftest.cases import Case, list_checks, list_timings
from blockwright.bench.suite import worker
from blockwright.jit.cpus import usable_cpus

_SHARE_FOR_CHECKS = 0.6
_HANG_SECONDS = 180
_MAX_WORKERS = 12
_BYTES_FOR_A_WORKER = 5e9  # a check at full size holds float64 copies of 8192x8192 matrices
_HOST_BYTES_FOR_A_WORKER = 2e9


def count_workers(device: torch.device) -> int:
    limits = [usable_cpus(), _MAX_WORKERS]
    if available := topology.memory_bytes().get("available"):
        limits.append(int(available / _HOST_BYTES_FOR_A_WORKER))
    if device.type == "cuda":
        limits.append(int(torch.cuda.mem_get_info(device)[0] / _BYTES_FOR_A_WORKER))
    return max(min(limits), 1)


@dataclass
class Selftest:
    """`on_row` is given each line to show, once `findings` holds what it tells of."""

    device: str
    on_row: Callable[[str], object]
    findings: list[Finding] = field(default_factory=list)

    def __post_init__(self) -> None:
        is_gpu = self.device != "cpu"
        self._checks, self._timings = list_checks(is_gpu=is_gpu), list_timings(is_gpu=is_gpu)
        self._finished: list[Case] = []

    def _work_through(
        self, cases: Sequence[Case], deadline: float, environment: dict[str, str]
    ) -> Iterator[Finding | Case | dict[str, Any]]:
        """Each case follows its findings. After a failure, a new process takes the rest."""
        waiting = list(cases)
        while waiting and time.monotonic() < deadline:
            settings = {"cases": list(waiting)}
            job = BenchmarkJob(
                "selftest", "selftest.job:run", settings, (self.device,), environment
            )
            with closing(worker.run(job, _HANG_SECONDS, deadline)) as messages:
                for message in messages:
                    if isinstance(message, dict) and "ended" in message:
                        yield waiting.pop(0)
                    elif isinstance(message, Problem) and message.name == job.name:
                        if waiting:
                            yield replace(message, name=waiting[0].name, remedy="")
                            yield waiting.pop(0)
                    else:
                        yield message

    def _run_side_by_side(
        self, cases: Sequence[Case], workers: int, deadline: float, environment: dict[str, str]
    ) -> None:
        messages = queue.SimpleQueue[Any]()

        def serve(share: Sequence[Case]) -> None:
            try:
                for message in self._work_through(share, deadline, environment):
                    messages.put(message)
            except OSError as error:  # no process could be started
                messages.put(Problem("*", "failed", str(error), device=self.device))
            finally:
                messages.put(None)

        for first in range(workers):
            threading.Thread(target=serve, args=(cases[first::workers],), daemon=True).start()
        while workers:
            if (message := messages.get()) is None:
                workers -= 1
            elif isinstance(message, Case):
                self._finished.append(message)
            elif isinstance(message, dict):
                self.on_row(message["line"])
            else:
                self.findings.append(message)
                if isinstance(message, Problem):
                    self.on_row(str(message))

    def run(self, seconds: float, workers: int) -> None:
        """The checks compile side by side. The timings then have the machine to themselves."""
        start = time.monotonic()
        # Tuning beside other workers would store the wrong winners.
        crowded = {"BLOCKWRIGHT_AUTOTUNE": "0", "OMP_WAIT_POLICY": "passive"}
        self._run_side_by_side(self._checks, workers, start + _SHARE_FOR_CHECKS * seconds, crowded)
        self._run_side_by_side(self._timings, 1, start + seconds, {})

    def list_unfinished(self, reason: str, remedy: str) -> list[Problem]:
        return [
            Problem(f"{kind} {case.name}", "skipped", reason, remedy, self.device)
            for kind, cases in (("checking", self._checks), ("timing", self._timings))
            for case in cases
            if case not in self._finished
        ]

    @property
    def faults(self) -> list[Problem]:
        return [f for f in self.findings if isinstance(f, Problem) and f.kind != "skipped"]

    @property
    def passed_checks(self) -> int:
        return sum(getattr(f, "name", "").startswith("selftest/error/") for f in self.findings)

    def summarise(self) -> str:
        timed = sum(case in self._finished for case in self._timings)
        checks = f"{self.passed_checks} of {len(self._checks)} checks passed"
        faults = format_count(len(self.faults), "fault")
        return f"{checks} and {timed} of {len(self._timings)} timings ran, with {faults}."
