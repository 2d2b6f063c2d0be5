"""The collectives of torch.distributed, timed and checked as nccl-tests does it."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from blockwright.bench import gpu_timing
from blockwright.bench.job import BenchmarkJob
from blockwright.bench.machine.bus_bandwidth import collective_result
from blockwright.bench.results import Finding, Problem
from blockwright.bench.sampling import Call, measure

_MOST_CALLS = 200
_RECORDED = "NCCL_", "RCCL_", "GLOO_"


class _Case(NamedTuple):
    run: Call
    result: Tensor
    wanted: Callable[[], Tensor]
    in_place: bool


def _data(rank: int, count: int, device: torch.device) -> Tensor:
    """Small whole numbers, so that sums are exact."""
    return ((torch.arange(count, device=device, dtype=torch.int32) % 251 + 7 * rank) % 251).float()


def _exchange(sent: Tensor, received: Tensor, rank: int, ranks: int) -> None:
    steps = [
        dist.P2POp(dist.isend, sent, (rank + 1) % ranks),
        dist.P2POp(dist.irecv, received, (rank - 1) % ranks),
    ]
    for request in dist.batch_isend_irecv(steps):
        request.wait()


def _case(name: str, count: int, device: torch.device) -> _Case:
    """`count` is of the largest buffer, and a multiple of the ranks."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    share, of = count // ranks, partial(_data, count=count, device=device)
    own, mine, out = of(rank), slice(rank * share, (rank + 1) * share), torch.full_like(of(0), -1)

    def total() -> Tensor:
        return sum(map(of, range(1, ranks)), of(0))

    def gathered(part: slice) -> Tensor:
        return torch.cat([of(other)[part].clone() for other in range(ranks)])

    # PyTorch 2.13 renamed these two.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    cases: dict[str, tuple[Call, Tensor, Callable[[], Tensor]]] = {
        "all_reduce": (partial(dist.all_reduce, own), own, total),
        "broadcast": (partial(dist.broadcast, own, 0), own, partial(of, 0)),
        "all_gather": (partial(gather, out, own[:share]), out, partial(gathered, slice(share))),
        "reduce_scatter": (partial(scatter, out[:share], own), out[:share], lambda: total()[mine]),
        "all_to_all": (partial(dist.all_to_all_single, out, own), out, partial(gathered, mine)),
        "send_receive": (
            partial(_exchange, own, out, rank, ranks),
            out,
            partial(of, (rank - 1) % ranks),
        ),
    }
    return _Case(*cases[name], in_place=cases[name][1] is own)


def _together(value: float, device: torch.device) -> float:
    """The mean over ranks, the same on all."""
    shared = torch.tensor([value], dtype=torch.float64, device=device)
    dist.all_reduce(shared)
    return float(shared) / dist.get_world_size()


def _turn(device: torch.device, run: Call, seconds: float) -> float:
    def timed(calls: int) -> float:
        _together(0, device)
        start = time.perf_counter()
        for _ in range(calls):
            run()
        gpu_timing.wait_for(device)
        return _together((time.perf_counter() - start) / calls, device)

    first = timed(1)
    return first if first > seconds else timed(min(int(seconds / first), _MOST_CALLS))


@contextmanager
def _joined(job: BenchmarkJob, rank: int, ranks: int) -> Iterator[torch.device]:
    place = rank
    if job["joins"]:
        shared, rank, ranks = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
        # Each job of a sweep forms a new group in the launcher's one store.
        store: Any = dist.PrefixStore(f"blockwright/{job['joins']}", shared)  # type: ignore[attr-defined]
        place = int(os.environ.get("LOCAL_RANK", 0))
    else:
        # A TCP store would listen on every interface.
        store = dist.FileStore(str(Path(job.scratch) / "ranks"), ranks)  # type: ignore[attr-defined]
    device, _ = gpu_timing.select_device(job.devices[place % len(job.devices)])
    torch.set_num_threads(1)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    yield device
    _together(0, device)
    dist.destroy_process_group()


def _as_rank(job: BenchmarkJob, rank: int, ranks: int) -> Iterator[Finding]:
    with _joined(job, rank, ranks) as device:
        ranks, is_gpu = dist.get_world_size(), device.type == "cuda"
        powers = range(3 if job["full"] else 6, 31 if is_gpu else 25, 1 if job["full"] else 6)
        sizes = job["sizes"] or [2**power for power in powers]
        counts = sorted({max(size // 4 // ranks, 1) * ranks for size in sizes})
        algorithm = job.environment.get("NCCL_ALGO")
        # NCCL's algorithms other than the ring are for all-reduce alone.
        for name in ["all_reduce"] if algorithm else job["operations"]:
            for count in counts:
                case = _case(name, count, device)
                case.run()
                wrong = _together(int((case.result != case.wanted()).sum()), device) * ranks
                case.result.zero_()  # Or sums in place would grow without end.
                timer = partial(_turn, device)
                seconds = measure({name: case.run}, rounds=job["rounds"], seconds=0.01, timer=timer)
                yield collective_result(
                    name,
                    seconds[name].samples,
                    in_place=case.in_place,
                    size=4 * count,
                    ranks=ranks,
                    settings=[algorithm] if algorithm else [],
                    device="gpus" if is_gpu else "cpu",
                    wrong=round(wrong),
                )
        library = "gloo"
        if is_gpu:
            library = "NCCL " + ".".join(map(str, torch.cuda.nccl.version()))
        settings = [f"{n}={v}" for n, v in sorted(os.environ.items()) if n.startswith(_RECORDED)]
        yield f"Collectives ran on {library}, with {', '.join(settings) or 'no settings'}."


def run(job: BenchmarkJob) -> Iterator[Finding]:
    """This process is rank 0, unless a launcher says otherwise."""
    ranks = (job["ranks"] or 2) if job.device == "cpu" else job["ranks"] or len(job.devices)
    if job["joins"]:
        yield from _as_rank(job, 0, 0)
        return
    if job.device != "cpu" and not 2 <= ranks <= len(job.devices):
        reason = f"{max(ranks, 2)} GPUs are needed, and there are {len(job.devices)}"
        yield Problem("collectives", "skipped", reason, "join more machines with torchrun", "gpus")
        return
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    command = [sys.executable, "-m", __name__, json.dumps(asdict(job)), str(ranks)]
    others = [subprocess.Popen([*command, str(rank)]) for rank in range(1, ranks)]
    try:
        yield from _as_rank(job, 0, ranks)
        for other in others:
            other.wait()
    finally:
        for other in others:
            other.kill()
            other.wait()


if __name__ == "__main__":
    list(_as_rank(BenchmarkJob(**json.loads(sys.argv[1])), int(sys.argv[3]), int(sys.argv[2])))
