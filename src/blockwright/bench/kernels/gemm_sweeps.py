"""The dense product as one of m, n and k varies, beside the peers installed."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from blockwright.bench import gpu_timing, kernel_sampling
from blockwright.bench.job import BenchmarkJob
from blockwright.bench.kernel_sampling import Measurement
from blockwright.bench.kernels import gemm
from blockwright.bench.machine.accelerator import count_wrong_products
from blockwright.bench.results import Finding
from blockwright.core.errors import WrongResultError
from blockwright.gpu.dense.tiles import MAX_GEMM_ROWS


def _make_contenders(a: torch.Tensor, b: torch.Tensor) -> dict[str, Any]:
    if a.is_cpu:
        return gemm.make_contenders(a, b)
    from blockwright.bench.kernels.gpu_benchmarks import prepare_our_matmul

    ours = {"ours": partial(prepare_our_matmul(a, b), a, b)} if len(a) <= MAX_GEMM_ROWS else {}
    return ours | {"vendor": partial(torch.mm, a, b)}


def run(job: BenchmarkJob) -> Iterator[Finding]:
    device, timer = gpu_timing.select_device(job.device)
    is_cpu = device.type == "cpu"
    fixed, dtype = (512, torch.float32) if is_cpu else (4096, torch.bfloat16)
    fixed = job["fixed"] or fixed
    # Views of two buffers. Whole numbers make the products exact.
    longest = max(fixed, *job["sweep"])
    left, right = (torch.randint(-8, 9, (fixed * longest,)).to(device, dtype) for _ in "ab")
    for swept in "mnk":
        shapes = {
            size: [size if axis == swept else fixed for axis in "mnk"] for size in job["sweep"]
        }
        contenders: dict[tuple[str, int], Any] = {}
        with gemm.match_numpy_threads():
            for size, (m, n, k) in shapes.items():
                a, b = left[: m * k].view(m, k), right[: k * n].view(k, n)
                for name, product in _make_contenders(a, b).items():
                    if count_wrong_products(torch.as_tensor(product()), a, b):
                        raise WrongResultError(f"{name}: the product of {m}x{n}x{k} is wrong")
                    contenders[name, size] = product
            # Each library takes all its turns together, and so waits only once for the last one's.
            pauses = {key: gemm.PAUSE_SECONDS for key in contenders if key[1] == min(shapes)}
            times = kernel_sampling.measure(
                dict(sorted(contenders.items())),
                rounds=job["rounds"],
                seconds=0.012,
                pauses=pauses if is_cpu else {},
                timer=timer,
                normalised=is_cpu,
            )
        stem = f"gemm/sweep of {swept}, others {fixed}"
        for size, (m, n, k) in shapes.items():
            figures = {name: seconds for (name, at), seconds in times.items() if at == size}
            facts = {"bytes": dtype.itemsize * (m * k + k * n + m * n)}
            measurement = Measurement(stem, figures, 2 * m * n * k, facts)
            yield from measurement.as_results(device=job.device, size=size, size_unit="")
