"""Checking results against absolute limits."""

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

_SIZE_TOLERANCE = 0.005  # a size may be copied from a table, which has three digits

Amount = tuple[float, str]
"""In its base unit, which is empty for a bare number."""


def _matches(text: str, pattern: str) -> bool:
    return text == pattern or fnmatchcase(text, pattern)


@dataclass(frozen=True)
class Requirement:
    """One [[require]] table. Its fields are the table's keys."""

    name: str
    device: str = "*"
    variant: str = "*"
    size: Amount | None = None
    min: Amount | None = None
    max: Amount | None = None

    def matches_name(self, result: Result) -> bool:
        return _matches(result.name, self.name) or _matches(result.name, f"{self.name}/*")

    def covers(self, result: Result) -> bool:
        if self.size and abs((result.size or 0) - self.size[0]) > _SIZE_TOLERANCE * self.size[0]:
            return False
        # Another tool's log does not say which GPU it ran on.
        is_any_gpu = result.device in ("gpu", "gpus") and self.device == "cuda:*"
        has_device = is_any_gpu or _matches(result.device, self.device)
        return self.matches_name(result) and has_device and _matches(result.variant, self.variant)

    def select(self, results: Sequence[Result]) -> list[Result]:
        """The results that it covers and that are in its units, as a family may have several."""
        covered = [result for result in results if self.covers(result)]
        units = {limit[1] for limit in (self.min, self.max) if limit}
        fitting = [r for r in covered if units <= {r.unit, "s" if r.seconds else r.unit}]
        if covered and not fitting:
            raise ValueError(
                f"{covered[0].name} is in {covered[0].unit or 'no unit'}, but the limit for "
                f"{self.name!r} is in {' and '.join(unit or 'no unit' for unit in sorted(units))}"
            )
        return fitting

    def is_touched_by(self, problem: Problem) -> bool:
        """Whether the problem is with these results, or with all of their benchmark."""
        parts = zip(problem.name.split("/"), self.name.split("/"), strict=False)
        is_of_all_gpus = problem.device in ("gpu", "gpus") and self.device.startswith("cuda")
        has_device = is_of_all_gpus or _matches(problem.device, self.device)
        return has_device and all(_matches(*pair) for pair in parts)


class UnmetRequirement(NamedTuple):
    host: str
    device: str
    name: str
    cause: str


class Acceptance(NamedTuple):
    hosts: list[str]
    checks: int
    failures: list[UnmetRequirement]

    @property
    def has_passed(self) -> bool:
        return not self.failures


def _parse_amount(value: Any) -> Amount:
    return (float(value), "") if is_number(value) else parse_quantity(str(value))


def parse_requirement(table: Any) -> Requirement:
    if not isinstance(table, dict) or "name" not in table:
        raise ValueError("it needs a name")
    for key, value in table.items():
        if key not in _PATTERNS + _AMOUNTS:
            raise ValueError(f"{key!r} is not one of {', '.join(_PATTERNS + _AMOUNTS)}")
        if key in _PATTERNS and not isinstance(value, str):
            raise ValueError(f"its {key} must be text, got {value!r}")
    amounts: dict[str, Any] = {key: _parse_amount(table[key]) for key in _AMOUNTS if key in table}
    return Requirement(**table | amounts)


def read_requirements(path: Path) -> list[Requirement]:
    tables, requirements = toml.read(path), []
    required = tables.get("require")
    if len(tables) != 1 or not isinstance(required, list) or not required:
        raise FormatError(f"{path} must hold [[require]] tables, and nothing else")
    for number, table in enumerate(required, 1):
        try:
            requirements.append(parse_requirement(table))
        except ValueError as error:
            raise FormatError(f"{path}, requirement {number}: {error}") from None
    return requirements


def _find_violations(requirement: Requirement, result: Result, binary: bool) -> Iterator[str]:
    for word, limit, sign in (("below", requirement.min, -1), ("above", requirement.max, 1)):
        if limit is None:
            continue
        value, unit = result.value, result.unit
        if limit[1] == "s" and result.seconds:
            value, unit = result.seconds, "s"
        if sign * (value - limit[0]) > 0:
            measured, allowed = (format_quantity(v, unit, binary=binary) for v in (value, limit[0]))
            yield f"{measured} is {word} {allowed}"
    if result.is_noisy:
        yield f"too noisy to judge, with a spread of {result.spread:.0%}"


def _describe_missing(requirement: Requirement, machine: MachineResults) -> str:
    named = filter(requirement.matches_name, machine.results)
    examples = list(dict.fromkeys(result.conditions for result in named))[-3:]
    return "missing" + (f"; there is {'; '.join(examples)}" if examples else "")


def _list_gpus(machine_results: MachineResults) -> list[str]:
    if not isinstance(gpus := machine_results.machine.get("gpus"), list):
        return []
    return [str(gpu.get("device")) for gpu in gpus if isinstance(gpu, dict)]


def check_requirements(
    machines: Sequence[MachineResults], requirements: Sequence[Requirement], *, binary: bool = False
) -> Acceptance:
    checks, failures = 0, []
    for machine in machines:
        unmet = [(fault.device, fault.name, f"wrong: {fault.reason}") for fault in machine.wrong]
        for requirement in requirements:
            covered = requirement.select(machine.results)
            checks += len(covered)
            for result in covered:
                causes = _find_violations(requirement, result, binary)
                unmet += [(result.device, result.title, cause) for cause in causes]
            problems = list(filter(requirement.is_touched_by, machine.problems))
            unmet += [(p.device, p.name, f"{p.kind}: {p.reason}") for p in problems]
            if not (covered or problems):
                cause = _describe_missing(requirement, machine)
                unmet.append((requirement.device, requirement.name, cause))
            if any(result.device.startswith("cuda") for result in covered):
                # Each of the machine's GPUs must have what its siblings have.
                seen = {result.device for result in covered} | {p.device for p in problems}
                gpus = [gpu for gpu in _list_gpus(machine) if _matches(gpu, requirement.device)]
                unmet += [(gpu, requirement.name, "missing") for gpu in gpus if gpu not in seen]
        failures += [UnmetRequirement(machine.host, *fields) for fields in dict.fromkeys(unmet)]
    return Acceptance([machine.host for machine in machines], checks, failures)
