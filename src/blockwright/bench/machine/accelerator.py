"""A GPU's arithmetic, bandwidth, launches and links. The code runs on any device of PyTorch's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from blockwright.bench import gpu_timing
from blockwright.bench.job import BenchmarkJob
from blockwright.bench.machine.cpu import no_room
from blockwright.bench.results import Finding, Problem
from blockwright.bench.sampling import Call, as_result, measure
from blockwright.cpu.probes.memory import ARRAYS_MOVED, SCALAR

_CHECKED_ROWS = 16


def whole_numbers(side: int, device: torch.device, seed: int) -> Tensor:
    """Random, as zeros would save power. Every format holds them, and fp32 their products."""
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randint(-8, 9, (side, side), device=device, generator=generator).float() / 8


def wrong_products(found: Tensor, a: Tensor, b: Tensor) -> int:
    """On some rows, against float64."""
    rows = torch.linspace(0, len(a) - 1, _CHECKED_ROWS).long().to(a.device)
    wanted = a[rows].double() @ b.double()
    limit = 2 * torch.finfo(found.dtype).eps * wanted.abs().max()
    return int((~((found[rows].double() - wanted).abs() <= limit)).sum())


@contextmanager
def _precision(name: str) -> Iterator[None]:
    settings: Any = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32" if name == "tf32" else "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before


def _product(name: str, a: Tensor, b: Tensor) -> Any:
    if name == "float8":
        is_cdna3 = "gfx94" in gpu_timing.architecture(a.device)
        dtype = torch.float8_e4m3fnuz if is_cdna3 else torch.float8_e4m3fn
        one = torch.ones((), device=a.device)
        return partial(
            torch._scaled_mm, a.to(dtype), b.to(dtype), one, one, out_dtype=torch.bfloat16
        )
    dtype = torch.float32 if name == "tf32" else getattr(torch, name)
    return partial(torch.mm, a.to(dtype), b.to(dtype), out=torch.empty_like(a, dtype=dtype))


def compute(job: BenchmarkJob) -> Iterator[Finding]:
    device, timer = gpu_timing.select_device(job.device)
    for side in job["sides"]:
        a, b = whole_numbers(side, device, 0), whole_numbers(side, device, 1).T
        for dtype in job["dtypes"]:
            name = f"compute/{dtype}"
            with _precision(dtype):
                try:
                    found = (run := _product(dtype, a, b))()
                except (RuntimeError, NotImplementedError, ValueError) as error:
                    if dtype != "float8":
                        raise
                    reason = str(error).strip().partition("\n")[0]
                    yield Problem(name, "skipped", reason, "use a GPU with FP8", job.device)
                    continue
                seconds = measure({name: run}, rounds=job["rounds"], timer=timer)[name]
            about: Any = {"device": job.device, "size": side, "size_unit": "cubed"}
            wrong = wrong_products(found, a, b)
            yield as_result(name, seconds, 2 * side**3, "FLOP/s", wrong=wrong, **about)


def _has_room(device: torch.device, size: int) -> bool:
    if device.type != "cuda":
        return True
    torch.cuda.empty_cache()
    return size < 0.8 * torch.cuda.mem_get_info(device)[0]


def memory(job: BenchmarkJob) -> Iterator[Finding]:
    device, timer = gpu_timing.select_device(job.device)
    for size in job["sizes"] or [2**power for power in range(20, 31, 1 if job["full"] else 5)]:
        if not _has_room(device, 6 * size):
            yield no_room("memory", 6 * size, job.device)
            continue
        a = (torch.arange(max(size // 8, 1), device=device) & 1023).double()
        b, c = 2048 - a, torch.empty_like(a)
        kernels: dict[str, Any] = {
            "copy": partial(c.copy_, a),
            "scale": partial(torch.mul, b, SCALAR, out=c),
            "add": partial(torch.add, a, b, out=c),
            "triad": partial(torch.add, a, b, alpha=SCALAR, out=c),
            "dot": partial(torch.dot, a, b),
        }
        # Each is a line in a, worked out another way. The dot product's terms repeat.
        lines = {
            "copy": (1, 0),
            "scale": (-SCALAR, SCALAR),
            "add": (0, 1),
            "triad": (1 - SCALAR, SCALAR),
        }
        laps, rest = divmod(len(a), 1024)
        dot = sum(i * (2048 - i) * (laps + (i < rest)) for i in range(1024))
        for name, seconds in measure(kernels, rounds=job["rounds"], timer=timer).items():
            c.fill_(-1)
            wanted = dot if name == "dot" else a * lines[name][0] + 2048 * lines[name][1]
            about: Any = {"device": job.device, "wrong": int((kernels[name]() != wanted).sum())}
            moved = ARRAYS_MOVED[name] * a.nbytes
            yield as_result(f"memory/{name}", seconds, moved, "B/s", size=size, **about)


def latency(job: BenchmarkJob) -> Iterator[Finding]:
    """Of a kernel on one element, launched from PyTorch."""
    device, timer = gpu_timing.select_device(job.device)
    launch = partial(torch.zeros(1, device=device).add_, 1)

    def round_trip() -> None:
        launch()
        gpu_timing.wait_for(device)

    times = measure({"launch": launch}, rounds=job["rounds"], timer=timer)
    times |= measure({"launch_and_wait": round_trip}, rounds=job["rounds"])
    for name, seconds in times.items():
        yield as_result(f"latency/{name}", seconds, device=job.device)


def _copied(
    job: BenchmarkJob, name: str, source: Tensor, target: Tensor, variant: str = ""
) -> Finding:
    _, timer = gpu_timing.select_device(job.device)
    target.fill_(-1)
    run: Call = partial(target.copy_, source, non_blocking=True)
    seconds = measure({name: run}, rounds=job["rounds"], timer=timer)[name]
    for own in (source, target):
        gpu_timing.wait_for(own.device)
    about: Any = {"device": job.device, "variant": variant, "size": source.nbytes}
    wrong = int((target.cpu() != source.cpu()).sum())
    return as_result(f"transfer/{name}", seconds, source.nbytes, "B/s", wrong=wrong, **about)


def transfer(job: BenchmarkJob) -> Iterator[Finding]:
    """Pinned memory to the device and back, and from the device to each of its siblings."""
    device, _ = gpu_timing.select_device(job.device)
    sizes = job["sizes"] or [2**power for power in range(12, 29, 1 if job["full"] else 8)]
    for size in sizes:
        if not _has_room(device, size):
            yield no_room("transfer", size, job.device)
            continue
        host = torch.arange(max(size // 8, 1), pin_memory=device.type == "cuda")
        there = torch.empty_like(host, device=device)
        yield _copied(job, "host_to_device", host, there)
        yield _copied(job, "device_to_host", there, host)
        for other in job["siblings"] if size == max(sizes) else ():
            beyond = torch.empty_like(there, device=other)
            yield _copied(job, "device_to_device", there, beyond, f"to {other}")
    if not job["siblings"]:
        remedy = "run where there are more"
        yield Problem(
            "transfer/device_to_device", "skipped", "there is one GPU", remedy, job.device
        )
