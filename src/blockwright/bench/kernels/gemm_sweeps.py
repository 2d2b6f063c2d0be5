"""The dense product as one of m, n and k varies, beside the peers installed."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from blockwright.bench import gpu_timing, kernel_sampling
from blockwright.bench.job import BenchmarkJob
from blockwright.bench.kernels import gemm
from blockwright.bench.machine.accelerator import wrong_products
from blockwright.bench.results import Finding
from blockwright.core.errors import WrongResultError
from blockwright.gpu.tiles import FEW_ROWS


def _contenders(a: torch.Tensor, b: torch.Tensor) -> dict[str, Any]:
    if a.is_cpu:
        return gemm.contenders_for("sweep", a, b)
    from blockwright.bench.kernels.gpu_benchmarks import own_product

    ours = {"ours": partial(own_product, a, b)} if len(a) <= FEW_ROWS else {}
    return ours | {"vendor": partial(torch.mm, a, b)}


def run(job: BenchmarkJob) -> Iterator[Finding]:
    device, timer = gpu_timing.select_device(job.device)
    is_cpu = device.type == "cpu"
    fixed, dtype = (512, torch.float32) if is_cpu else (4096, torch.bfloat16)
    fixed = job["fixed"] or fixed
    shapes = {
        (axis, size): tuple(size if own == axis else fixed for own in "mnk")
        for axis in "mnk"
        for size in job["sweep"]
    }
    # Views of two buffers. Whole numbers make the products exact.
    longest = max(fixed, *job["sweep"])
    left, right = (torch.randint(-8, 9, (fixed * longest,)).to(device, dtype) for _ in "ab")
    for axis in "mnk":
        runs: dict[tuple[str, int], Any] = {}
        with gemm.numpy_threads(torch.get_num_threads()):
            for size in job["sweep"]:
                m, n, k = shapes[axis, size]
                a, b = left[: m * k].view(m, k), right[: k * n].view(k, n)
                for name, product in _contenders(a, b).items():
                    if wrong_products(torch.as_tensor(product()), a, b):
                        raise WrongResultError(f"{name}: the product of {m}x{n}x{k} is wrong")
                    runs[name, size] = product
            # Each library takes all its turns together, and so waits only once for the last one's.
            runs = dict(sorted(runs.items()))
            pauses = {key: gemm.PAUSE_SECONDS for key in runs if key[1] == min(job["sweep"])}
            times = kernel_sampling.measure(
                runs,
                rounds=job["rounds"],
                seconds=0.012,
                pauses=pauses if is_cpu else {},
                timer=timer,
                normalised=is_cpu,
            )
        for size in job["sweep"]:
            m, n, k = shapes[axis, size]
            peers = {name: own for (name, at), own in times.items() if at == size}
            yield from kernel_sampling.with_peers(
                f"gemm/sweep of {axis}, others {fixed}",
                peers.pop("ours", None),
                peers,
                2 * m * n * k,
                facts={"bytes": dtype.itemsize * (m * k + k * n + m * n)},
                device=job.device,
                size=size,
                size_unit="",
            )
