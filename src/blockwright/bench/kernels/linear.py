"""The sparse linear layer beside the machine's peak, the dense layer and other sparse libraries."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from blockwright.bench import kernel_sampling
from blockwright.bench.kernels.common import MAX_ELEMENTS, is_close
from blockwright.bench.kernels.sparse_peers import SparsePeers
from blockwright.bench.sampling import Call, MedianSeconds
from blockwright.core import timing
from blockwright.core.errors import WrongResultError
from blockwright.cpu.probes.peaks import PeakProbe, ReadProbe
from blockwright.jit.target import cache_bytes
from blockwright.layout import Layout, patterns
from blockwright.layout.geometry import Pair, as_block
from blockwright.ops import machine
from blockwright.ops.functional import linear

_TURN_SECONDS = 0.02
_CLOSE_SECOND = 1.5  # a peer this much slower than the best at first is not timed again
_TOLERANCE = 1e-4  # of the largest output; fp32 sums in another order differ by far less


@dataclass(frozen=True)
class LinearGrid:
    """The cases to time, which are every combination of these."""

    blocks: Sequence[Pair]
    sizes: Sequence[Pair]
    """(in, out)"""
    densities: Sequence[float]
    rows: Sequence[int]

    def __post_init__(self) -> None:
        for block in self.blocks:
            as_block(block)
        for density in self.densities:
            if not 0 < density <= 1:
                raise ValueError(f"a density must be above 0 and at most 1, got {density}")
        for rows, (ins, outs) in product(self.rows, self.sizes):
            if rows < 1:
                raise ValueError(f"rows must be at least 1, got {rows}")
            if max(ins * outs, rows * ins, rows * outs) > MAX_ELEMENTS:
                raise ValueError(
                    f"{rows} rows of a {ins}x{outs} layer need a dense matrix of more than "
                    f"{MAX_ELEMENTS} elements, the limit for the comparison"
                )

    def __len__(self) -> int:
        return len(self.blocks) * len(self.sizes) * len(self.densities) * len(self.rows)

    def make_layouts(self) -> Iterator[tuple[Layout, float]]:
        """Each layout, with the density that was asked of it."""
        for block, (ins, outs), density in product(self.blocks, self.sizes, self.densities):
            layout = patterns.random((outs, ins), block, density, seed=0)
            if not layout.nnz:
                raise ValueError(f"a density of {density} leaves {layout} with nothing to time")
            yield layout, density


@dataclass(frozen=True)
class LinearCaseTimes:
    """One case's measurements. Times are medians, in seconds per call."""

    block: Pair
    ins: int
    outs: int
    density: float
    rows: int
    flops: int
    """Of the forward product, counting only the blocks present."""
    bytes: int
    """Weights, indices, inputs and outputs, once each."""
    peak_flops_per_second: float
    read_bytes_per_second: float
    """Over a buffer of `bytes`, so from the same level of cache."""
    forward_seconds: float
    training_seconds: float
    """Forward and both gradients."""
    dense_seconds: float
    evicted_seconds: float
    best_peer: str | None
    peer_seconds: dict[str, float]
    evicted_peer_seconds: float | None

    @property
    def ratios(self) -> dict[str, float | None]:
        at_peak = self.flops / self.peak_flops_per_second
        roofline = max(at_peak, self.bytes / self.read_bytes_per_second)
        peer = self.peer_seconds[self.best_peer] if self.best_peer else None
        evicted_peer = self.evicted_peer_seconds
        return {
            "forward_of_peak": at_peak / self.forward_seconds,
            "training_of_peak": 3 * at_peak / self.training_seconds,
            "forward_of_roofline": roofline / self.forward_seconds,
            "over_dense": self.dense_seconds / self.forward_seconds,
            "over_best_peer": peer and peer / self.forward_seconds,
            "evicted_of_peak": at_peak / self.evicted_seconds,
            "evicted_over_best_peer": evicted_peer and evicted_peer / self.evicted_seconds,
        }


def geometric_means(cases: Sequence[LinearCaseTimes]) -> dict[str, float | None]:
    columns = {name: [case.ratios[name] for case in cases] for name in cases[0].ratios}
    return {
        name: statistics.geometric_mean(filter(None, column)) if all(column) else None
        for name, column in columns.items()
    }


def measure(grid: LinearGrid, *, rounds: int, with_peers: bool) -> Iterator[LinearCaseTimes]:
    peak, evict = PeakProbe(machine.current()), ReadProbe(machine.current(), 4 * cache_bytes(3))
    for layout, density in grid.make_layouts():
        (outs, ins), generator = layout.shape, torch.Generator().manual_seed(0)
        values = layout.pack(torch.randn(outs, ins, generator=generator))
        peers = SparsePeers(layout, values) if with_peers else None
        for rows in grid.rows:
            x = torch.randn(rows, ins, generator=generator)
            yield _measure_case(layout, density, values, x, peers, peak, evict, rounds)


def _measure_case(
    layout: Layout,
    density: float,
    values: Tensor,
    x: Tensor,
    peers: SparsePeers | None,
    peak: PeakProbe,
    evict: ReadProbe,
    rounds: int,
) -> LinearCaseTimes:
    (outs, ins), rows = layout.shape, len(x)
    forward, dense = partial(linear, x, values, layout), partial(F.linear, x, layout.unpack(values))
    expected = dense()
    if not _is_product(forward(), expected):
        raise WrongResultError(f"the product with {layout} and {rows} rows is wrong")
    leaves, dy = (x.detach().requires_grad_(), values.detach().requires_grad_()), expected.clone()
    size = 4 * (values.numel() + layout.nnz + rows * (ins + outs))
    read = ReadProbe(machine.current(), size)
    peer_seconds, finalists = _screen_peers(peers, x, expected) if peers else ({}, [])

    contenders: dict[object, Call] = {
        "peak": peak,
        "forward": forward,
        "training": lambda: torch.autograd.grad(linear(*leaves, layout), leaves, dy),
        "read": read,
        "dense": dense,
        **dict(enumerate(run for _, run in finalists)),
    }
    seconds = kernel_sampling.measure(contenders, rounds=rounds, seconds=_TURN_SECONDS)
    ranked = sorted(range(len(finalists)), key=seconds.__getitem__)
    peer_seconds |= {finalists[i][0]: seconds[i] for i in reversed(ranked)}
    best_peer, best_run = finalists[ranked[0]] if ranked else (None, None)

    evicted = _time_evicted([forward, best_run] if best_run else [forward], evict, rounds)
    return LinearCaseTimes(
        block=layout.block,
        ins=ins,
        outs=outs,
        density=density,
        rows=rows,
        flops=2 * rows * values.numel(),
        bytes=size,
        peak_flops_per_second=peak.flops / seconds["peak"],
        read_bytes_per_second=read.bytes / seconds["read"],
        forward_seconds=seconds["forward"],
        training_seconds=seconds["training"],
        dense_seconds=seconds["dense"],
        evicted_seconds=evicted[0],
        best_peer=best_peer,
        peer_seconds=peer_seconds,
        evicted_peer_seconds=evicted[1] if best_run else None,
    )


def _is_product(result: object, expected: Tensor) -> bool:
    """Whether `result` is the expected product or its transpose."""
    actual = torch.as_tensor(result).reshape(-1)
    return any(is_close(actual, form.reshape(-1), _TOLERANCE) for form in (expected, expected.T))


def _screen_peers(
    peers: SparsePeers, x: Tensor, expected: Tensor
) -> tuple[dict[str, float], list[tuple[str, Call]]]:
    """Try every form of every peer. Return each peer's best time, and the forms that may win."""
    tried = []
    for name, prepare in peers.list_forms(x):
        try:
            run = prepare()
            start = time.perf_counter()
            result = run()
            first = time.perf_counter() - start
        except RuntimeError:
            continue  # The library does not offer this form.
        if _is_product(result, expected):
            # A call this long has warmed up within itself.
            tried.append((first if first > 0.3 else min(timing.sample(run, 0.02)), name, run))
    tried.sort(key=lambda form: form[0])
    best = {name: seconds for seconds, name, _ in reversed(tried)}
    return best, [(name, run) for took, name, run in tried if took <= _CLOSE_SECOND * tried[0][0]]


def _time_evicted(contenders: Sequence[Call], evict: ReadProbe, rounds: int) -> list[float]:
    turns = [[timing.sample(run, 0, before=evict)[0] for run in contenders] for _ in range(rounds)]
    return [MedianSeconds(times) for times in zip(*turns, strict=True)]
