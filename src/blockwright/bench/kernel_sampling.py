"""Timing our code beside the reference kernel and its peers, and turning that into results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from blockwright.bench import sampling
from blockwright.bench.results import Result
from blockwright.bench.sampling import Call, MedianSeconds, Name, as_result
from blockwright.cpu.probes.peaks import ReferenceProbe
from blockwright.ops import machine


def measure(
    contenders: Mapping[Name, Call], *, pause: float = 0, normalised: bool = True, **options: Any
) -> dict[Name, MedianSeconds]:
    """`sampling.measure`, with the reference kernel before each turn if `normalised`."""
    options.setdefault("pauses", dict.fromkeys(contenders, pause))
    reference = ReferenceProbe(machine.current()) if normalised else None
    return sampling.measure(contenders, reference=reference, **options)


@dataclass(frozen=True)
class Measurement:
    """One case of a benchmark: our figure beside those of the peers."""

    name: str
    figures: Mapping[str, float]
    """By contender, in `unit`. Ours is under "ours". A time is the median of one call."""
    flops: float | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Details to store with our result."""
    notes: Sequence[str] = ()
    unit: str = "s"
    density: float | None = None

    @property
    def ours(self) -> float:
        return self.figures["ours"]

    @property
    def peers(self) -> dict[str, float]:
        return {name: figure for name, figure in self.figures.items() if name != "ours"}

    @property
    def best_peer(self) -> str | None:
        return min(self.peers, key=self.figures.__getitem__, default=None)

    @property
    def gain(self) -> float | None:
        """How many times as fast as the best peer ours is."""
        return self.figures[self.best_peer] / self.ours if self.best_peer else None

    def as_results(self, stem: str = "", **details: Any) -> Iterator[Result]:
        """Our result and then each peer's, named `stem`/contender. `stem` defaults to `name`."""
        stem, unit = stem or self.name, "FLOP/s" if self.flops else self.unit
        if "ours" in self.figures:
            facts = dict(self.facts)
            if self.best_peer and self.unit == "s":
                facts = {"gain": self.gain, "peer": self.best_peer} | facts
            yield as_result(f"{stem}/ours", self.ours, self.flops, unit, facts=facts, **details)
        for name, figure in self.peers.items():
            yield as_result(f"{stem}/{name}", figure, self.flops, unit, **details)


def sparse_facts(series: str, density: float, ours: float, dense: float) -> dict[str, Any]:
    """The facts that the report needs for its plot of speed-up against sparsity."""
    return {"series": series, "density": density, "over_dense": dense / ours}
