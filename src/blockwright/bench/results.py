"""What every benchmark gives, whether it is ours or another tool's. All is in base units."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

from blockwright.core.units import format_bytes, format_quantity

NOISY_SPREAD = 0.15
_MAX_NAMED = 8

Direction = Literal["higher", "lower", "neither"]
Member = TypeVar("Member")
GroupKey = TypeVar("GroupKey")


class ResultKey(NamedTuple):
    name: str
    variant: str
    device: str
    size: int | None


@dataclass(frozen=True)
class Result:
    """One figure, with the samples behind it. Its fields are the keys of the file format."""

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
    def key(self) -> ResultKey:
        return ResultKey(self.name, self.variant, self.device, self.size)

    @cached_property
    def settings(self) -> dict[str, str]:
        """How its tool was set, beyond the variant. Results that differ here are no repeats."""
        stored = self.facts.get("settings")
        return {name: str(stored[name]) for name in stored} if isinstance(stored, dict) else {}

    @property
    def key_and_settings(self) -> tuple[ResultKey, frozenset[tuple[str, str]]]:
        return self.key, frozenset(self.settings.items())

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

    @property
    def is_one_call(self) -> bool:
        """Whether its time is a latency. A sample of memory is of many passes."""
        return self.seconds is not None and not self.name.startswith("memory/")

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
        return join_labels(self.name, self.variant, self.size_text)

    @property
    def conditions(self) -> str:
        """What sets it apart from other results of the same name."""
        return join_labels(self.device, self.variant, self.size_text)


@dataclass(frozen=True)
class Problem:
    """Why there is no figure, or why it cannot be trusted. Its fields are keys of the format."""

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
    """The findings on one machine, from one run of the benchmarks or from one log."""

    host: str = ""
    tool: str = "blockwright"
    started: str = ""
    machine: dict[str, Any] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    source: str = ""
    """Where it was read from."""
    other_hosts: list[str] = field(default_factory=list)
    """The hosts after the first, if the source holds runs on several."""

    @property
    def hosts(self) -> list[str]:
        return [self.host, *self.other_hosts] if self.host else []

    def add_host(self, host: str) -> None:
        if not self.host:
            self.host = host
        elif host and host not in self.hosts:
            self.other_hosts.append(host)

    def add(self, findings: Iterable[Finding]) -> "MachineResults":
        """Results with the same key and settings become one, with the samples of all."""
        results = list(self.results)
        for finding in findings:
            if isinstance(finding, Result):
                results.append(finding)
            elif isinstance(finding, Problem):
                self.problems.append(finding)
            else:
                self.notes.append(finding)
        self.problems, self.notes = [*dict.fromkeys(self.problems)], [*dict.fromkeys(self.notes)]
        groups = group_by(results, lambda result: result.key_and_settings).values()
        self.results = [group[0] if len(group) == 1 else _merge_repeats(group) for group in groups]
        return self

    @property
    def findings(self) -> list[Finding]:
        return [*self.results, *self.problems, *self.notes]

    @property
    def wrong(self) -> list[Problem]:
        counts = [
            Problem(result.title, "wrong", f"{result.wrong} values were wrong", "", result.device)
            for result in self.results
            if result.wrong
        ]
        return counts + [problem for problem in self.problems if problem.kind == "wrong"]

    @property
    def faults(self) -> list[Problem]:
        """What no check may pass: wrong values, and benchmarks that failed."""
        return [*self.wrong, *(problem for problem in self.problems if problem.kind == "failed")]


def _merge_repeats(repeats: Sequence[Result]) -> Result:
    first = repeats[0]
    samples: list[float] = []
    processes: list[int] = []
    for result in repeats:
        if result.unit != first.unit:
            raise ValueError(f"{result.title} is given both in {first.unit} and in {result.unit}")
        if (work := result.work) == first.work:
            samples += result.samples
        else:
            values = result.samples if work is None else [work / t for t in result.samples]
            samples += values if first.work is None else [first.work / v for v in values]
        processes += result.processes or [len(result.samples)]
    has_reference = all(result.reference for result in repeats)
    reference = [t for result in repeats for t in result.reference] if has_reference else ()
    wrong = sum(result.wrong for result in repeats)
    return replace(first, samples=samples, processes=processes, reference=reference, wrong=wrong)


def join_first(names: Sequence[str]) -> str:
    rest = len(names) - _MAX_NAMED
    return "; ".join(names[:_MAX_NAMED]) + (f"; and {rest} more" if rest > 0 else "")


def settings_as_facts(settings: Mapping[str, object]) -> dict[str, Any]:
    """A setting that is at its default should be empty or zero, and is left out."""
    return {"settings": {name: str(value) for name, value in settings.items() if value}}


def group_by(
    members: Iterable[Member], key: Callable[[Member], GroupKey]
) -> dict[GroupKey, list[Member]]:
    """The groups are in the order of their first members."""
    groups: dict[GroupKey, list[Member]] = {}
    for member in members:
        groups.setdefault(key(member), []).append(member)
    return groups


def skip_for_memory(name: str, size: int, device: str = "cpu") -> Problem:
    reason = f"{format_bytes(size, binary=True)} of memory is not free"
    return Problem(name, "skipped", reason, "choose smaller sizes in a TOML file", device)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def device_class(device: str) -> str:
    """The same for devices that should be equally fast, such as the GPUs of a machine."""
    return "gpu" if device.startswith("cuda") else device


def join_labels(*labels: str) -> str:
    """With commas, and without the empty ones."""
    return ", ".join(filter(None, labels))


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
