"""Dense products without a break, on all the given devices at once."""

import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from blockwright.bench import gpu_timing
from blockwright.bench.job import BenchmarkJob
from blockwright.bench.machine.accelerator import count_wrong_products, draw_exact_matrix
from blockwright.bench.machine.sensors import Sensors
from blockwright.bench.results import Finding, Problem, Result
from blockwright.core.extras import install_advice
from blockwright.cpu.products import matmul

_WINDOWS = 12
_LONGEST_WINDOW = 1.0
_BURST_SECONDS = 0.02
_NOTABLE_FALL = 0.1
_REMEDIES = {
    "cpu": "run on the machine itself, with its cpufreq and hwmon drivers",
    "cuda": f"{install_advice('gpu')}, or install ROCm's amdsmi",
}


def _load_device(job: BenchmarkJob, start: threading.Barrier, name: str) -> Iterator[Finding]:
    try:
        device, _ = gpu_timing.select_device(name)
        is_cpu, sensors = device.type == "cpu", Sensors.for_device(name)
        side, dtype = (1024, torch.float32) if is_cpu else (8192, torch.bfloat16)
        side = job["side"] or side
        a, b = (draw_exact_matrix(side, side, device, seed).to(dtype) for seed in (0, 1))
        first, out = matmul(a, b), torch.empty_like(a)
        wrong = torch.tensor(count_wrong_products(first, a, b), device=device)
    except BaseException:
        start.abort()
        raise
    sensor_names = ("clock", "temperature") if is_cpu else ("clock", "temperature", "power")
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
        reading = sensors.read(*sensor_names, "throttles")
        readings.append(reading | {"at": time.perf_counter() - began})

    always_read = [key for key in ("at", *sensor_names) if all(key in r for r in readings)]
    facts = {key: [reading[key] for reading in readings] for key in always_read}
    title = f"sustained/{gpu_timing.dtype_name(dtype)}"
    details: Any = {"size": side, "size_unit": "cubed", "wrong": int(wrong), "facts": facts}
    yield Result(title, "FLOP/s", samples, 2 * side**3, name, **details)
    for sensor in sensor_names:
        if sensor not in facts:
            reason = sensors.unavailable_reason or "the system does not report it"
            yield Problem(f"sustained/{sensor}", "skipped", reason, _REMEDIES[device.type], name)
    if throttles := {cause for reading in readings for cause in reading.get("throttles", ())}:
        yield f"Under load, {name} was throttled by: {'; '.join(sorted(throttles))}."
    quarter = len(samples) // 4
    fall = 1 - statistics.median(samples[:quarter]) / statistics.median(samples[-quarter:])
    if fall > _NOTABLE_FALL:
        yield f"Under load, {name}'s rate fell by {fall:.0%} from first quarter to last."


def run(job: BenchmarkJob) -> Iterator[Finding]:
    start = threading.Barrier(len(job.devices))

    def load(device: str) -> list[Finding]:
        return list(_load_device(job, start, device))

    with ThreadPoolExecutor(len(job.devices)) as threads:
        futures = [threads.submit(load, name) for name in job.devices]
    for name, future in zip(job.devices, futures, strict=True):
        if error := future.exception():
            is_bystander = isinstance(error, threading.BrokenBarrierError)
            reason = "another device could not start" if is_bystander else str(error)
            yield Problem("sustained", "failed", reason, device=name)
        else:
            yield from future.result()
