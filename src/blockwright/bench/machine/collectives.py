"""The collectives of torch.distributed, timed and checked as nccl-tests does it."""

import json
import math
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
from blockwright.bench.results import Finding, Problem, skip_for_memory
from blockwright.bench.sampling import Call, measure

_MAX_CALLS = 200
_BUFFERS = 7  # as large as the message, with those that check it
_RECORDED_PREFIXES = "NCCL_", "RCCL_", "GLOO_"


class _CollectiveCase(NamedTuple):
    run: Call
    result: Tensor
    expected: Callable[[], Tensor]
    in_place: bool


def _rank_data(rank: int, count: int, device: torch.device) -> Tensor:
    """Small whole numbers, so that sums are exact."""
    return ((torch.arange(count, device=device, dtype=torch.int32) % 251 + 7 * rank) % 251).float()


def _exchange(sent: Tensor, received: Tensor, rank: int, ranks: int) -> None:
    steps = [
        dist.P2POp(dist.isend, sent, (rank + 1) % ranks),
        dist.P2POp(dist.irecv, received, (rank - 1) % ranks),
    ]
    for request in dist.batch_isend_irecv(steps):
        request.wait()


def _prepare_case(name: str, count: int, device: torch.device) -> _CollectiveCase:
    """`count` is of the largest buffer, and a multiple of the ranks."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    share, data_of = count // ranks, partial(_rank_data, count=count, device=device)
    sent, out = data_of(rank), torch.full_like(data_of(0), -1)
    head, ours = slice(share), slice(rank * share, (rank + 1) * share)

    def total() -> Tensor:
        return sum(map(data_of, range(1, ranks)), data_of(0))

    def from_all(part: slice) -> Tensor:
        return torch.cat([data_of(other)[part].clone() for other in range(ranks)])

    # PyTorch 2.13 renamed these two.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    sender = (rank - 1) % ranks
    cases: dict[str, tuple[Call, Tensor, Callable[[], Tensor]]] = {
        "all_reduce": (partial(dist.all_reduce, sent), sent, total),
        "broadcast": (partial(dist.broadcast, sent, 0), sent, partial(data_of, 0)),
        "all_gather": (partial(gather, out, sent[head]), out, partial(from_all, head)),
        "reduce_scatter": (partial(scatter, out[head], sent), out[head], lambda: total()[ours]),
        "all_to_all": (partial(dist.all_to_all_single, out, sent), out, partial(from_all, ours)),
        "send_receive": (partial(_exchange, sent, out, rank, ranks), out, lambda: data_of(sender)),
    }
    return _CollectiveCase(*cases[name], in_place=cases[name][1] is sent)


def _mean_over_ranks(value: float, device: torch.device) -> float:
    shared = torch.tensor([value], dtype=torch.float64, device=device)
    dist.all_reduce(shared)
    return float(shared) / dist.get_world_size()


def _time_turn(device: torch.device, run: Call, seconds: float) -> float:
    def time_calls(calls: int) -> float:
        _mean_over_ranks(0, device)
        start = time.perf_counter()
        for _ in range(calls):
            run()
        gpu_timing.wait_for(device)
        return _mean_over_ranks((time.perf_counter() - start) / calls, device)

    first = time_calls(1)
    return first if first > seconds else time_calls(min(int(seconds / first), _MAX_CALLS))


@contextmanager
def _join_group(job: BenchmarkJob, rank: int, ranks: int) -> Iterator[torch.device]:
    local_rank = rank
    if job["launched_job"]:
        shared, rank, ranks = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
        # Each job of a sweep forms a new group in the launcher's one store.
        store: Any = dist.PrefixStore(f"blockwright/{job['launched_job']}", shared)  # type: ignore[attr-defined]
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
    else:
        # A TCP store would listen on every interface.
        store = dist.FileStore(str(Path(job.scratch) / "ranks"), ranks)  # type: ignore[attr-defined]
    device, _ = gpu_timing.select_device(job.devices[local_rank % len(job.devices)])
    torch.set_num_threads(1)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    yield device
    _mean_over_ranks(0, device)
    dist.destroy_process_group()


def _run_rank(job: BenchmarkJob, rank: int, ranks: int) -> Iterator[Finding]:
    with _join_group(job, rank, ranks) as device:
        ranks, is_gpu = dist.get_world_size(), device.type == "cuda"
        powers = range(3 if job["full"] else 6, 31 if is_gpu else 25, 1 if job["full"] else 6)
        sizes = job["sizes"] or [2**power for power in powers]
        counts = sorted({max(size // 4 // ranks, 1) * ranks for size in sizes})
        # Every rank must decide alike, so this goes by the memory that a GPU has in all.
        room = torch.cuda.get_device_properties(device).total_memory if is_gpu else math.inf
        for count in [count for count in counts if _BUFFERS * 4 * count > room]:
            counts.remove(count)
            yield skip_for_memory("collectives", _BUFFERS * 4 * count, "gpus")
        algorithm = job.environment.get("NCCL_ALGO")
        # NCCL's algorithms other than the ring are for all-reduce alone.
        for name in ["all_reduce"] if algorithm else job["operations"]:
            for count in counts:
                case = _prepare_case(name, count, device)
                case.run()
                mean_wrong = _mean_over_ranks(int((case.result != case.expected()).sum()), device)
                case.result.zero_()  # Or sums in place would grow without end.
                timer = partial(_time_turn, device)
                seconds = measure({name: case.run}, rounds=job["rounds"], seconds=0.01, timer=timer)
                yield collective_result(
                    name,
                    seconds[name].samples,
                    in_place=case.in_place,
                    size=4 * count,
                    ranks=ranks,
                    settings=[algorithm] if algorithm else [],
                    device="gpus" if is_gpu else "cpu",
                    wrong=round(mean_wrong * ranks),
                )
        library = "NCCL " + ".".join(map(str, torch.cuda.nccl.version())) if is_gpu else "gloo"
        names = sorted(name for name in os.environ if name.startswith(_RECORDED_PREFIXES))
        settings = [f"{name}={os.environ[name]}" for name in names]
        yield f"Collectives ran on {library}, with {', '.join(settings) or 'no settings'}."


def run(job: BenchmarkJob) -> Iterator[Finding]:
    """This process is rank 0, unless a launcher says otherwise."""
    algorithm = job.environment.get("NCCL_ALGO", "")
    if "NVLS" in algorithm and (torch.version.hip or torch.cuda.get_device_capability() < (9, 0)):
        yield f"All-reduce by {algorithm} was left out, since it needs an H100 or a later GPU."
        return
    ranks = (job["ranks"] or 2) if job.device == "cpu" else job["ranks"] or len(job.devices)
    if job["launched_job"]:
        yield from _run_rank(job, 0, 0)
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
        yield from _run_rank(job, 0, ranks)
        for other in others:
            other.wait()
    finally:
        for other in others:
            other.kill()
            other.wait()


if __name__ == "__main__":
    list(_run_rank(BenchmarkJob(**json.loads(sys.argv[1])), int(sys.argv[3]), int(sys.argv[2])))
