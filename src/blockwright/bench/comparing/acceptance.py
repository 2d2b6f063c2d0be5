"""Holding results against absolute limits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from blockwright.bench.result_json import is_number
from blockwright.bench.results import MachineResults, Problem, Result
from blockwright.core.errors import FormatError
from blockwright.core.units import format_quantity, parse_quantity
from blockwright.formats import toml

_PATTERNS, _AMOUNTS = ("name", "device", "variant"), ("size", "min", "max")

_PRINTED = 0.005  # a size may be copied from a table, which has three digits

Amount = tuple[float, str]
"""In its base unit, which is empty for a bare number."""


def _fits(text: str, pattern: str) -> bool:
    return text == pattern or fnmatchcase(text, pattern)


@dataclass(frozen=True)
class Rule:
    name: str
    device: str = "*"
    variant: str = "*"
    size: Amount | None = None
    min: Amount | None = None
    max: Amount | None = None

    def names(self, own: Result) -> bool:
        return _fits(own.name, self.name) or _fits(own.name, f"{self.name}/*")

    def covers(self, own: Result) -> bool:
        has_size = (
            self.size is None or abs((own.size or 0) - self.size[0]) <= _PRINTED * self.size[0]
        )
        # Another tool's log does not say which GPU it ran on.
        is_any_gpu = own.device in ("gpu", "gpus") and self.device == "cuda:*"
        has_device = is_any_gpu or _fits(own.device, self.device)
        return self.names(own) and has_size and has_device and _fits(own.variant, self.variant)

    def limited(self, results: Sequence[Result]) -> list[Result]:
        """Those that it covers and that are in its units, as a family may have several."""
        covered = [own for own in results if self.covers(own)]
        units = {limit[1] for limit in (self.min, self.max) if limit}
        fitting = [own for own in covered if units <= {own.unit, "s" if own.seconds else own.unit}]
        if covered and not fitting:
            raise ValueError(
                f"{covered[0].name} is in {covered[0].unit or 'no unit'}, but the limit for "
                f"{self.name!r} is in {' and '.join(own or 'no unit' for own in sorted(units))}"
            )
        return fitting

    def is_touched_by(self, problem: Problem) -> bool:
        """Whether the problem is with these results, or with all of their benchmark."""
        parts = zip(problem.name.split("/"), self.name.split("/"), strict=False)
        is_of_all_gpus = problem.device == "gpus" and self.device.startswith("cuda")
        return all(_fits(*pair) for pair in parts) and (
            is_of_all_gpus or _fits(problem.device, self.device)
        )


class Failure(NamedTuple):
    host: str
    device: str
    name: str
    cause: str


class Acceptance(NamedTuple):
    hosts: list[str]
    checks: int
    failures: list[Failure]

    @property
    def has_passed(self) -> bool:
        return not self.failures


def _amount(value: Any) -> Amount:
    return (float(value), "") if is_number(value) else parse_quantity(str(value))


def _rule(entry: Any) -> Rule:
    if not isinstance(entry, dict) or "name" not in entry:
        raise ValueError("it needs a name")
    for key, value in entry.items():
        if key not in _PATTERNS + _AMOUNTS:
            raise ValueError(f"{key!r} is not one of {', '.join(_PATTERNS + _AMOUNTS)}")
        if key in _PATTERNS and not isinstance(value, str):
            raise ValueError(f"its {key} must be text, got {value!r}")
    amounts: dict[str, Any] = {key: _amount(entry[key]) for key in _AMOUNTS if key in entry}
    return Rule(**entry | amounts)


def read_rules(path: Path) -> list[Rule]:
    tables, rules = toml.read(path), []
    if (
        set(tables) != {"require"}
        or not isinstance(tables["require"], list)
        or not tables["require"]
    ):
        raise FormatError(f"{path} must hold [[require]] tables, and nothing else")
    for number, entry in enumerate(tables["require"], 1):
        try:
            rules.append(_rule(entry))
        except ValueError as error:
            raise FormatError(f"{path}, requirement {number}: {error}") from None
    return rules


def _faults(rule: Rule, own: Result, binary: bool) -> Iterator[str]:
    for word, limit, sign in (("below", rule.min, -1), ("above", rule.max, 1)):
        if limit is None:
            continue
        value, unit = own.value, own.unit
        if limit[1] == "s" and own.seconds:
            value, unit = own.seconds, "s"
        if sign * (value - limit[0]) > 0:
            found, wanted = (format_quantity(v, unit, binary=binary) for v in (value, limit[0]))
            yield f"{found} is {word} {wanted}"
    if own.is_noisy:
        yield f"too noisy to judge, with a spread of {own.spread:.0%}"


def _missing(rule: Rule, run: MachineResults) -> str:
    near = (own for own in run.results if rule.names(own))
    found = [
        *dict.fromkeys(", ".join(filter(None, (r.device, r.variant, r.size_text))) for r in near)
    ]
    return "missing" + (f"; there is {'; '.join(found[-3:])}" if found else "")


def judge(
    machines: Sequence[MachineResults], rules: Sequence[Rule], *, binary: bool = False
) -> Acceptance:
    checks, failures = 0, []
    for run in machines:
        found = [(own.device, own.name, f"wrong: {own.reason}") for own in run.wrong]
        for rule in rules:
            covered = rule.limited(run.results)
            checks += len(covered)
            found += [(r.device, r.title, why) for r in covered for why in _faults(rule, r, binary)]
            problems = [own for own in run.problems if rule.is_touched_by(own)]
            found += [(own.device, own.name, f"{own.kind}: {own.reason}") for own in problems]
            if not (covered or problems):
                found.append((rule.device, rule.name, _missing(rule, run)))
            found += [
                (gpu, rule.name, "missing") for gpu in _left_out(run, rule, covered, problems)
            ]
        failures += [Failure(run.host, *own) for own in dict.fromkeys(found)]
    return Acceptance([run.host for run in machines], checks, failures)


def _left_out(
    run: MachineResults, rule: Rule, covered: Sequence[Result], problems: Sequence[Problem]
) -> list[str]:
    """The machine's GPUs that lack what their siblings have."""
    seen = {own.device for own in covered} | {own.device for own in problems}
    gpus = run.machine.get("gpus")
    if not isinstance(gpus, list) or not any(own.device.startswith("cuda") for own in covered):
        return []
    names = [str(own.get("device")) for own in gpus if isinstance(own, dict)]
    return [own for own in names if own not in seen and _fits(own, rule.device)]
