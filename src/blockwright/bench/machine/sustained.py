"""Dense products without a break, on all the given devices at once."""

import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from blockwright.bench import gpu_timing
from blockwright.bench.job import BenchmarkJob
from blockwright.bench.machine.accelerator import whole_numbers, wrong_products
from blockwright.bench.machine.sensors import Sensors
from blockwright.bench.results import Finding, Problem, Result
from blockwright.cpu.products import matmul

_WINDOWS = 12
_LONGEST_WINDOW = 1.0
_BURST_SECONDS = 0.02
_FALL = 0.1
_REMEDIES = {
    "cpu": "run on the machine itself, with its cpufreq and hwmon drivers",
    "cuda": "install the [gpu] extra, or ROCm's amdsmi",
}


def _load(job: BenchmarkJob, start: threading.Barrier, name: str) -> list[Finding]:
    try:
        device, _ = gpu_timing.select_device(name)
        is_cpu, sensors = device.type == "cpu", Sensors.of(name)
        side, dtype = (1024, torch.float32) if is_cpu else (8192, torch.bfloat16)
        side = job["side"] or side
        a, b = (whole_numbers(side, device, seed).to(dtype) for seed in (0, 1))
        first, out = matmul(a, b), torch.empty_like(a)
        wrong = torch.tensor(wrong_products(first, a, b), device=device)
    except BaseException:
        start.abort()
        raise
    wanted = ("clock", "temperature") if is_cpu else ("clock", "temperature", "power")
    window = min(job["seconds"] / _WINDOWS, _LONGEST_WINDOW)
    samples: list[float] = []
    readings: list[dict[str, Any]] = []
    burst = 1
    start.wait()
    began = time.perf_counter()
    while len(samples) < _WINDOWS or time.perf_counter() - began < job["seconds"]:
        calls, spent = 0, 0.0
        while not calls or spent < window:
            since = time.perf_counter()
            for _ in range(burst):
                matmul(a, b, out=out)
            gpu_timing.wait_for(device)
            calls, spent = calls + burst, spent + time.perf_counter() - since
            burst = max(int(min(_BURST_SECONDS, window) * calls / spent), 1)
            wrong += (out != first).sum()
            gpu_timing.wait_for(device)
        samples.append(spent / calls)
        readings.append(sensors.read(*wanted, "throttles") | {"at": time.perf_counter() - began})

    facts = {
        n: [own[n] for own in readings] for n in ("at", *wanted) if all(n in r for r in readings)
    }
    findings: list[Finding] = [
        Result(
            f"sustained/{str(dtype).removeprefix('torch.')}",
            "FLOP/s",
            samples,
            2 * side**3,
            device=name,
            size=side,
            size_unit="cubed",
            wrong=int(wrong),
            facts=facts,
        )
    ]
    for sensor in (own for own in wanted if own not in facts):
        reason = sensors.trouble or "the system does not report it"
        findings.append(
            Problem(f"sustained/{sensor}", "skipped", reason, _REMEDIES[device.type], name)
        )
    if throttles := sorted({reason for own in readings for reason in own.get("throttles", ())}):
        findings.append(f"Under load, {name} was throttled by: {'; '.join(throttles)}.")
    quarter = len(samples) // 4
    fall = 1 - statistics.median(samples[:quarter]) / statistics.median(samples[-quarter:])
    if fall > _FALL:
        findings.append(f"Under load, {name}'s rate fell by {fall:.0%} from first quarter to last.")
    return findings


def run(job: BenchmarkJob) -> Iterator[Finding]:
    load = partial(_load, job, threading.Barrier(len(job.devices)))
    with ThreadPoolExecutor(len(job.devices)) as threads:
        loads = [threads.submit(load, name) for name in job.devices]
    for name, own in zip(job.devices, loads, strict=True):
        if error := own.exception():
            is_bystander = isinstance(error, threading.BrokenBarrierError)
            reason = "another device could not start" if is_bystander else str(error)
            yield Problem("sustained", "failed", reason, device=name)
        else:
            yield from own.result()
