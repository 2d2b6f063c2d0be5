"""Running the chosen benchmarks, and keeping what they find whatever happens."""

import signal
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from typing import Any

from blockwright.bench.comparing.outliers import lagging_siblings
from blockwright.bench.job import BenchmarkJob
from blockwright.bench.machine.sensors import changes_in_health
from blockwright.bench.results import Finding, MachineResults, Problem
from blockwright.bench.suite import plan, worker

_BUSY_SHARE = 0.5
_SURVEY = BenchmarkJob("survey", "machine.survey:as_job")


def new_run(machine: dict[str, Any]) -> MachineResults:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return MachineResults(socket.gethostname(), started=now, machine=machine)


@contextmanager
def _stopping_like_ctrl_c() -> Iterator[None]:
    """Schedulers end a job with SIGTERM."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _collect(job: BenchmarkJob, timeout: float, findings: list[Finding]) -> dict[str, Any]:
    """Adds to `findings` one by one, so that an interruption loses none. Returns any facts."""
    facts: dict[str, Any] = {}
    with closing(worker.run(job, timeout)) as stream:
        for found in stream:
            facts.update(found) if isinstance(found, dict) else findings.append(found)
    return facts


def _busy(machine: dict[str, Any]) -> Iterator[str]:
    load, cpus = machine.get("load"), sum(map(len, machine.get("numa_nodes", {}).values()))
    if load and load[0] > _BUSY_SHARE * cpus:
        yield f"The machine was busy before the run, with a load of {load[0]:.1f} on {cpus} CPUs."


def _health(before: Iterable[dict[str, Any]], after: Iterable[dict[str, Any]]) -> Iterator[Finding]:
    later = {own["device"]: own["before"] for own in after}
    for own in before:
        device = own["device"]
        if own["unreadable"]:
            remedy = "install the [gpu] extra, or ROCm's amdsmi"
            yield Problem("health", "skipped", own["unreadable"], remedy, device)
        if device not in later:
            yield Problem("health", "failed", "it could not be seen after the run", device=device)
            continue
        own["after"] = later[device]
        yield from changes_in_health(device, own["before"], own["after"])


def run(
    choice: plan.Choice,
    devices: Sequence[str],
    timeout: float,
    progress: Callable[[BenchmarkJob, int, int], object],
) -> tuple[MachineResults, bool]:
    """The findings, and whether the run was interrupted."""
    made, is_interrupted = new_run({}), False
    findings: list[Finding] = []
    waiting = [BenchmarkJob(name, "") for name in choice]
    try:
        with _stopping_like_ctrl_c():
            made.machine = _collect(_SURVEY, max(timeout, 60), findings)
            findings += _busy(made.machine)
            gpus = made.machine.get("gpus", [])
            chosen = plan.devices(devices, [own["device"] for own in gpus])
            waiting, skipped = plan.jobs(choice, chosen)
            findings += skipped
            if not (gpus or devices) and list(choice) != ["disk"]:
                remedy = "run where there is one, with a PyTorch built for it"
                findings.append(Problem("*", "skipped", "PyTorch sees no GPU", remedy, "gpus"))
            total, failed = len(waiting), list[tuple[Any, ...]]()
            while waiting:
                job, known = waiting[0], len(findings)
                if (kind := (job.name, job.devices, job.environment)) not in failed:
                    progress(job, total - len(waiting), total)
                    _collect(job, timeout, findings)
                # A repeat would only hang again.
                if any(
                    isinstance(own, Problem) and own.kind == "failed" for own in findings[known:]
                ):
                    failed.append(kind)
                waiting.pop(0)
            if gpus:
                findings += _health(gpus, _collect(_SURVEY, timeout, findings).get("gpus", []))
    except KeyboardInterrupt:
        is_interrupted = True
        reason, remedy = "the run was interrupted before it had finished", "run it again"
        findings += [Problem(job.name, "skipped", reason, remedy, job.device) for job in waiting]
    made.add(findings)
    return made.add(lagging_siblings(made.results)), is_interrupted
