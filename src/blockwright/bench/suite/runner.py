"""Running the chosen benchmarks, and keeping what they find whatever happens."""

import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from datetime import UTC, datetime
from importlib.util import find_spec
from typing import Any

from blockwright.bench.comparing.outliers import report_lagging_gpus
from blockwright.bench.job import BenchmarkJob
from blockwright.bench.machine.sensors import compare_health
from blockwright.bench.results import Finding, MachineResults, Problem
from blockwright.bench.suite import plan, worker
from blockwright.bench.suite.journal import Journal
from blockwright.core.extras import install_advice
from blockwright.core.interrupts import interrupt_on_termination

Announce = Callable[[str], object]

_BUSY_SHARE = 0.5
_LONG_SECONDS = 90
_SURVEY = BenchmarkJob("survey", "machine.survey:run")


def start_results(machine: dict[str, Any]) -> MachineResults:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return MachineResults(socket.gethostname(), started=now, machine=machine)


def _collect(job: BenchmarkJob, timeout: float, findings: list[Finding]) -> dict[str, Any]:
    """Adds to `findings` one by one, so that an interruption loses none. Returns any facts."""
    facts: dict[str, Any] = {}
    with closing(worker.run(job, timeout)) as stream:
        for message in stream:
            facts.update(message) if isinstance(message, dict) else findings.append(message)
    return facts


def _warn_if_busy(machine: dict[str, Any]) -> Iterator[str]:
    load, cpus = machine.get("load"), sum(map(len, machine.get("numa_nodes", {}).values()))
    if load and load[0] > _BUSY_SHARE * cpus:
        yield f"The machine was busy before the run, with a load of {load[0]:.1f} on {cpus} CPUs."


def _check_health(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> Iterator[Finding]:
    later = {gpu["device"]: gpu["before"] for gpu in after}
    for gpu in before:
        device = gpu["device"]
        if gpu["unreadable"]:
            remedy = f"{install_advice('gpu')}, or install ROCm's amdsmi"
            yield Problem("health", "skipped", gpu["unreadable"], remedy, device)
        if device not in later:
            yield Problem("health", "failed", "it could not be seen after the run", device=device)
            continue
        gpu["after"] = later[device]
        yield from compare_health(device, gpu["before"], gpu["after"])


def _resume(
    jobs: Sequence[BenchmarkJob], journal: Journal, findings: list[Finding], announce: Announce
) -> dict[int, BenchmarkJob]:
    """The jobs that are still to run, by their numbers. The others' findings are added."""
    recalled = {number: journal.recall(number, job) for number, job in enumerate(jobs)}
    if done := list(filter(None, recalled.values())):
        findings += [finding for job in done for finding in job.findings]
        findings.append(f"{len(done)} of {len(jobs)} jobs are from a run at {done[0].started}.")
        announce(f"{findings[-1]} To start again, delete {journal.path}.")
    waiting = {number: jobs[number] for number, found in recalled.items() if found is None}
    if (seconds := sum(map(plan.estimate_seconds, waiting.values()))) > _LONG_SECONDS:
        announce(f"This should take about {seconds / 60:.0f} minutes.")
    return waiting


def run(
    benchmarks: plan.SettingsByBenchmark,
    devices: Sequence[str],
    timeout: float,
    journal: Journal,
    announce: Announce,
) -> tuple[MachineResults, bool]:
    """The findings, and whether the run was interrupted."""
    machine_results, is_interrupted = start_results({}), False
    findings: list[Finding] = []
    waiting = dict(enumerate(BenchmarkJob(name, "") for name in benchmarks))
    try:
        with interrupt_on_termination():
            machine_results.machine = _collect(_SURVEY, max(timeout, 60), findings)
            findings += _warn_if_busy(machine_results.machine)
            gpus = machine_results.machine.get("gpus", [])
            chosen = plan.choose_devices(devices, [gpu["device"] for gpu in gpus])
            jobs, remarks = plan.make_jobs(benchmarks, chosen)
            findings += remarks
            if not (gpus or devices) and benchmarks.keys() - {"disk", "throughput"}:
                cause = "PyTorch sees no GPU" if find_spec("torch") else "they need PyTorch"
                remedy = "run where there is one, with a PyTorch built for it"
                findings.append(Problem("*", "skipped", cause, remedy, "gpus"))
            waiting, failed = _resume(jobs, journal, findings, announce), list[tuple[Any, ...]]()
            for number, job in list(waiting.items()):
                # A repeat would only hang again.
                if (identity := (job.name, job.devices, job.environment)) not in failed:
                    announce(f"[{number + 1}/{len(jobs)}] {job.name} on {job.device}")
                    earlier = len(findings)
                    _collect(job, timeout, findings)
                    found = findings[earlier:]
                    if any(isinstance(f, Problem) and f.kind == "failed" for f in found):
                        failed.append(identity)
                    else:
                        journal.record(number, job, found, machine_results.started)
                del waiting[number]
            if gpus:
                gpus_after = _collect(_SURVEY, timeout, findings).get("gpus", [])
                findings += _check_health(gpus, gpus_after)
    except KeyboardInterrupt:
        is_interrupted = True
        reason, remedy = "the run was interrupted before it had finished", "run it again"
        findings += [
            Problem(job.name, "skipped", reason, remedy, job.device) for job in waiting.values()
        ]
    machine_results.add(findings)
    return machine_results.add(report_lagging_gpus(machine_results.results)), is_interrupted
