"""Sharing the cases out among worker processes, whose crash or hang costs only one case."""

import os
import queue
import tempfile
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
_SUSPECT_SECONDS = 90  # a case that the deadline cuts short after so long counts as hung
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

    def _work_through(self, job: BenchmarkJob, deadline: float) -> Iterator[Any]:
        """Each case follows its findings. After a failure, a new process takes the place."""
        cases = job.settings["cases"]
        while len(os.listdir(job["claims"])) < len(cases) and time.monotonic() < deadline:
            running, since, has_begun = None, 0.0, False
            with closing(worker.run(job, _HANG_SECONDS, deadline)) as messages:
                for message in messages:
                    if isinstance(message, dict) and "started" in message:
                        running, since, has_begun = (
                            cases[message["started"]],
                            time.monotonic(),
                            True,
                        )
                    elif isinstance(message, dict) and "ended" in message:
                        yield running
                        running = None
                    elif isinstance(message, Problem) and message.name == job.name and running:
                        yield from (replace(message, name=running.name, remedy=""), running)
                        running = None
                    else:
                        yield message
            if running and (seconds := time.monotonic() - since) >= _SUSPECT_SECONDS:
                reason = f"it had not ended after {seconds:.0f} s, when the time ran out"
                yield from (Problem(running.name, "failed", reason, device=self.device), running)
            elif running:
                yield {"line": f"{running.name}: it was still running when the time ran out"}
            if not has_begun:
                return

    def _run_side_by_side(
        self, cases: Sequence[Case], workers: int, deadline: float, environment: dict[str, str]
    ) -> None:
        messages = queue.SimpleQueue[Any]()

        def serve(job: BenchmarkJob) -> None:
            try:
                for message in self._work_through(job, deadline):
                    messages.put(message)
            except OSError as error:  # no process could be started
                messages.put(Problem("*", "failed", str(error), device=self.device))
            finally:
                messages.put(None)

        with tempfile.TemporaryDirectory(prefix="blockwright-") as claims:
            settings = {"cases": list(cases), "claims": claims}
            job = BenchmarkJob(
                "selftest", "selftest.job:run", settings, (self.device,), environment
            )
            for _ in range(workers):
                threading.Thread(target=serve, args=(job,), daemon=True).start()
            self._collect(messages, workers)

    def _collect(self, messages: queue.SimpleQueue[Any], workers: int) -> None:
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
        troubled = {f.name for f in self.findings if isinstance(f, Problem)}
        timed = sum(case in self._finished and case.name not in troubled for case in self._timings)
        checks = f"{self.passed_checks} of {len(self._checks)} checks passed"
        faults = format_count(len(self.faults), "fault")
        return f"{checks} and {timed} of {len(self._timings)} timings ran, with {faults}."
