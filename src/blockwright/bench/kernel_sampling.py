"""The harness as benchmarks of code use it: beside the reference kernel, and beside peers."""

from collections.abc import Iterator, Mapping
from typing import Any

from blockwright.bench import sampling
from blockwright.bench.results import Result
from blockwright.bench.sampling import Call, Name, Seconds, as_result
from blockwright.cpu.probes.peaks import ReferenceProbe
from blockwright.ops import machine


def measure(
    contenders: Mapping[Name, Call], *, pause: float = 0, normalised: bool = True, **options: Any
) -> dict[Name, Seconds]:
    options.setdefault("pauses", dict.fromkeys(contenders, pause))
    reference = ReferenceProbe(machine.current()) if normalised else None
    return sampling.measure(contenders, reference=reference, **options)


def with_peers(
    stem: str,
    ours: float | None,
    peers: Mapping[str, float],
    flops: float | None = None,
    *,
    facts: Mapping[str, Any] | None = None,
    **details: Any,
) -> Iterator[Result]:
    """Our result, which notes its gain over the best peer, and then each peer's."""
    unit, best = "FLOP/s" if flops else "s", min(peers, key=peers.__getitem__, default=None)
    if ours is not None:
        gain = {"gain": peers[best] / ours, "peer": best} if best else {}
        yield as_result(
            f"{stem}/ours", ours, flops, unit, facts={**gain, **(facts or {})}, **details
        )
    for name, seconds in peers.items():
        yield as_result(f"{stem}/{name}", seconds, flops, unit, **details)


def sparse_facts(series: str, density: float, ours: float, dense: float) -> dict[str, Any]:
    """For the report's plot of speed-up against sparsity."""
    return {"series": series, "density": density, "over_dense": dense / ours}
