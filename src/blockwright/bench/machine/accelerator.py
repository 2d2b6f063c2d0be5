"""A GPU's arithmetic, bandwidth, launches and links. The code runs on any device of PyTorch's."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from blockwright.bench import gpu_timing
from blockwright.bench.job import BenchmarkJob
from blockwright.bench.kernels.common import rows_to_check
from blockwright.bench.machine import topology
from blockwright.bench.machine.cases import describe_product
from blockwright.bench.results import Finding, Problem, first_line, skip_for_memory
from blockwright.bench.sampling import Call, as_result, measure
from blockwright.cpu.probes.memory import ARRAYS_MOVED, SCALAR
from blockwright.interop import compat


def draw_exact_matrix(rows: int, cols: int, device: torch.device, seed: int) -> Tensor:
    """Random, as zeros would save power. Every format holds them, and fp32 their products."""
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randint(-8, 9, (rows, cols), device=device, generator=generator).float() / 8


def count_wrong_products(product: Tensor, a: Tensor, b: Tensor) -> int:
    """On some rows, against float64."""
    rows = rows_to_check(len(a)).to(a.device)
    expected = a[rows].double() @ b.double()
    limit = 2 * torch.finfo(product.dtype).eps * expected.abs().max()
    return int((~((product[rows].double() - expected).abs() <= limit)).sum())


def _prepare_product(name: str, a: Tensor, b: Tensor) -> Any:
    if name == "float8":
        is_cdna3 = "gfx94" in gpu_timing.architecture(a.device)
        dtype = torch.float8_e4m3fnuz if is_cdna3 else torch.float8_e4m3fn
        one = torch.ones((), device=a.device)
        return partial(
            compat.scaled_mm, a.to(dtype), b.to(dtype), one, one, out_dtype=torch.bfloat16
        )
    dtype = torch.float32 if name == "tf32" else getattr(torch, name)
    return partial(
        torch.mm, a.to(dtype), b.to(dtype), out=a.new_empty(len(a), b.shape[1], dtype=dtype)
    )


def _leave_out(job: BenchmarkJob, name: str, size: int) -> Finding:
    """A preset's larger cases are for larger GPUs, so without them nothing is missing."""
    problem = skip_for_memory(name, size, job.device)
    is_preset = "preset" in job.settings
    return f"On {job.device}, {name} is scaled down: {problem.reason}." if is_preset else problem


def measure_compute(job: BenchmarkJob) -> Iterator[Finding]:
    cubes = [(side,) * 3 for side in job["sides"]]
    return measure_products(job, [*cubes, *job["shapes"]], job["dtypes"])


def measure_products(
    job: BenchmarkJob, shapes: Sequence[Sequence[int]], dtypes: Sequence[str]
) -> Iterator[Finding]:
    """The vendor's library, on each m, n and k."""
    device, timer = gpu_timing.select_device(job.device)
    for m, n, k in shapes:
        if not has_memory_for(device, needed := 12 * (m * k + k * n + m * n)):
            yield _leave_out(job, "compute", needed)
            continue
        rows, cols = (n, m) if n % 16 else (m, n)  # PyTorch's FP8 takes any number only of rows
        a, b = draw_exact_matrix(rows, k, device, 0), draw_exact_matrix(cols, k, device, 1).T
        for dtype in dtypes:
            name = f"compute/{dtype}"
            with gpu_timing.fp32_precision(tf32=dtype == "tf32"):
                try:
                    product = (run := _prepare_product(dtype, a, b))()
                except (RuntimeError, NotImplementedError, ValueError) as error:
                    if dtype != "float8":
                        raise
                    remedy = "use a GPU with FP8"
                    yield Problem(name, "skipped", first_line(error), remedy, job.device)
                    continue
                seconds = measure({name: run}, rounds=job["rounds"], timer=timer)[name]
            details: Any = {"device": job.device, **describe_product(m, n, k)}
            wrong = count_wrong_products(product, a, b)
            yield as_result(name, seconds, 2 * m * n * k, "FLOP/s", wrong=wrong, **details)


def has_memory_for(device: torch.device, size: int) -> bool:
    if device.type != "cuda":
        return topology.has_memory_for(size)
    torch.cuda.empty_cache()
    return size < 0.8 * torch.cuda.mem_get_info(device)[0]


def measure_memory(job: BenchmarkJob) -> Iterator[Finding]:
    device, timer = gpu_timing.select_device(job.device)
    for size in job["sizes"] or [2**power for power in range(20, 31, 1 if job["full"] else 5)]:
        if not has_memory_for(device, 6 * size):
            yield _leave_out(job, "memory", 6 * size)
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
        # Each result is p * a + 2048 * q. The dot product's terms repeat.
        p = {"copy": 1, "scale": -SCALAR, "add": 0, "triad": 1 - SCALAR}
        q = {"copy": 0, "scale": SCALAR, "add": 1, "triad": SCALAR}
        laps, rest = divmod(len(a), 1024)
        dot = sum(i * (2048 - i) * (laps + (i < rest)) for i in range(1024))
        for name, seconds in measure(kernels, rounds=job["rounds"], timer=timer).items():
            c.fill_(-1)
            expected = dot if name == "dot" else a * p[name] + 2048 * q[name]
            details: Any = {"device": job.device, "wrong": int((kernels[name]() != expected).sum())}
            moved = ARRAYS_MOVED[name] * a.nbytes
            yield as_result(f"memory/{name}", seconds, moved, "B/s", size=size, **details)


def measure_latency(job: BenchmarkJob) -> Iterator[Finding]:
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


def _measure_copy(
    job: BenchmarkJob, name: str, source: Tensor, target: Tensor, variant: str = ""
) -> Finding:
    _, timer = gpu_timing.select_device(job.device)
    target.fill_(-1)
    run: Call = partial(target.copy_, source, non_blocking=True)
    seconds = measure({name: run}, rounds=job["rounds"], timer=timer)[name]
    for tensor in (source, target):
        gpu_timing.wait_for(tensor.device)
    details: Any = {"device": job.device, "variant": variant, "size": source.nbytes}
    wrong = int((target.cpu() != source.cpu()).sum())
    return as_result(f"transfer/{name}", seconds, source.nbytes, "B/s", wrong=wrong, **details)


def _measure_both_ways(
    job: BenchmarkJob, name: str, here: Tensor, there: Tensor, variant: str = ""
) -> Finding:
    """The sum of two copies at once. Each has streams of its own, so the host times them."""
    targets = [torch.empty_like(one, pin_memory=one.is_pinned()).fill_(-1) for one in (there, here)]
    copies = list(zip((here, there), targets, strict=True))
    streams = [[torch.cuda.Stream(one.device) for one in pair if one.is_cuda] for pair in copies]

    def wait() -> None:
        for tensor in (here, there):
            gpu_timing.wait_for(tensor.device)

    def run() -> None:
        for (source, target), own in zip(copies, streams, strict=True):
            with ExitStack() as stack:
                for stream in own:
                    stack.enter_context(torch.cuda.stream(stream))
                target.copy_(source, non_blocking=True)
        wait()

    wait()
    seconds = measure({name: run}, rounds=job["rounds"])[name]
    wrong = sum(int((target.cpu() != source.cpu()).sum()) for source, target in copies)
    details: Any = {"device": job.device, "variant": variant, "size": here.nbytes, "wrong": wrong}
    return as_result(f"transfer/{name}", seconds, 2 * here.nbytes, "B/s", **details)


def measure_transfer(job: BenchmarkJob) -> Iterator[Finding]:
    """Pinned memory to the device and back, and from the device to each of its siblings.

    The largest size also goes both ways at once.
    """
    device, _ = gpu_timing.select_device(job.device)
    sizes = job["sizes"] or [2**power for power in range(12, 29, 1 if job["full"] else 8)]
    for size in sizes:
        if not has_memory_for(device, 2 * size):
            yield skip_for_memory("transfer", 2 * size, job.device)
            continue
        host = torch.arange(max(size // 8, 1), pin_memory=device.type == "cuda")
        on_device = torch.empty_like(host, device=device)
        yield _measure_copy(job, "host_to_device", host, on_device)
        yield _measure_copy(job, "device_to_host", on_device, host)
        if size < max(sizes):
            continue
        yield _measure_both_ways(job, "host_both_ways", on_device, host)
        for sibling in job["siblings"]:
            on_sibling = torch.empty_like(on_device, device=sibling)
            yield _measure_copy(job, "device_to_device", on_device, on_sibling, f"to {sibling}")
            yield _measure_both_ways(
                job, "device_both_ways", on_device, on_sibling, f"to {sibling}"
            )
    if not job["siblings"]:
        reason, remedy = "there is one GPU", "run where there are more"
        yield Problem("transfer/device_to_device", "skipped", reason, remedy, job.device)
