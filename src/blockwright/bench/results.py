"""What every benchmark gives, whether it is ours or another tool's. All is in base units."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from blockwright.core.units import format_quantity

NOISY_SPREAD = 0.15

Direction = Literal["higher", "lower", "neither"]


class Key(NamedTuple):
    name: str
    variant: str
    device: str
    size: int | None


@dataclass(frozen=True)
class Result:
    name: str
    """From general to particular, as in memory/triad."""
    unit: str
    samples: Sequence[float]
    """In `unit`, or in seconds if there is `work`."""
    work: float | None = None
    """The bytes, FLOPs or tokens of one sample."""
    device: str = "cpu"
    variant: str = ""
    """How the machine was used, as in "8 ranks"."""
    size: int | None = None
    size_unit: str = "B"
    better: Direction | None = None
    """By default, higher for a rate and lower for all else."""
    processes: Sequence[int] = ()
    """How many of the samples came from each process, if there were several."""
    reference: Sequence[float] = ()
    """The seconds that the reference kernel took beside each sample."""
    wrong: int = 0
    facts: Mapping[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> Key:
        return Key(self.name, self.variant, self.device, self.size)

    @property
    def direction(self) -> Direction:
        return self.better or ("higher" if self.unit.endswith(("/s", "IOPS")) else "lower")

    @cached_property
    def _median(self) -> float:
        return statistics.median(self.samples)

    @property
    def value(self) -> float:
        return self._median if self.work is None else self.work / self._median

    @property
    def seconds(self) -> float | None:
        return self._median if self.work is not None or self.unit == "s" else None

    @cached_property
    def spread(self) -> float | None:
        """The distance between the quartiles, as a share of the median."""
        if len(self.samples) < 2 or not self._median:
            return None
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / abs(self._median)

    @property
    def is_noisy(self) -> bool:
        return (self.spread or 0) > NOISY_SPREAD

    @property
    def size_text(self) -> str:
        if self.size is None:
            return ""
        if self.size_unit != "B":
            return f"{self.size} {self.size_unit}".rstrip()
        return format_quantity(self.size, "B", binary=self.size % 1024 == 0)

    @property
    def title(self) -> str:
        return ", ".join(filter(None, (self.name, self.variant, self.size_text)))


@dataclass(frozen=True)
class Problem:
    """Why there is no figure, or why a figure cannot be trusted."""

    name: str
    kind: Literal["skipped", "failed", "wrong"]
    reason: str
    remedy: str = ""
    device: str = "cpu"

    def __str__(self) -> str:
        remedy = f" {self.remedy[:1].upper()}{self.remedy[1:]}." if self.remedy else ""
        subject = "Everything" if self.name == "*" else self.name
        place = "" if self.device == self.name else f" on {self.device}"
        return f"{subject}{place}: {self.kind}: {self.reason.rstrip('.')}.{remedy}"


Finding = Result | Problem | str
"""Text is a note."""


@dataclass
class MachineResults:
    """One machine's findings."""

    host: str = ""
    tool: str = "blockwright"
    started: str = ""
    machine: dict[str, Any] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    source: str = ""
    """Where it was read from."""

    def add(self, findings: Iterable[Finding]) -> "MachineResults":
        """Results with the same key become one, with the samples of all."""
        results = list(self.results)
        for found in findings:
            if isinstance(found, Result):
                results.append(found)
            elif isinstance(found, Problem):
                self.problems.append(found)
            else:
                self.notes.append(found)
        self.problems, self.notes = [*dict.fromkeys(self.problems)], [*dict.fromkeys(self.notes)]
        self.results = merged(results)
        return self

    @property
    def findings(self) -> list[Finding]:
        return [*self.results, *self.problems, *self.notes]

    @property
    def wrong(self) -> list[Problem]:
        counted = [
            Problem(own.title, "wrong", f"{own.wrong} values were wrong", device=own.device)
            for own in self.results
            if own.wrong
        ]
        return counted + [own for own in self.problems if own.kind == "wrong"]

    @property
    def faults(self) -> list[Problem]:
        """What no check may pass: wrong values, and benchmarks that failed."""
        return [*self.wrong, *(own for own in self.problems if own.kind == "failed")]


def merged(results: Iterable[Result]) -> list[Result]:
    groups: dict[Key, list[Result]] = {}
    for own in results:
        groups.setdefault(own.key, []).append(own)
    return [group[0] if len(group) == 1 else _joined(group) for group in groups.values()]


def _joined(group: Sequence[Result]) -> Result:
    first = group[0]
    samples: list[float] = []
    for own in group:
        if own.unit != first.unit:
            raise ValueError(f"{own.title} is given both in {first.unit} and in {own.unit}")
        if own.work == first.work:
            samples += own.samples
        else:
            values = own.samples if own.work is None else [own.work / t for t in own.samples]
            samples += values if first.work is None else [first.work / v for v in values]
    has_reference = all(own.reference for own in group)
    return replace(
        first,
        samples=samples,
        processes=[count for own in group for count in own.processes or [len(own.samples)]],
        reference=[t for own in group for t in own.reference] if has_reference else (),
        wrong=sum(own.wrong for own in group),
    )


def kind_of(device: str) -> str:
    """What devices have in common that should be equally fast."""
    return "gpu" if device.startswith("cuda") else device


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
