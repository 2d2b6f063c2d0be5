"""The file format of results. docs/benchmarks.md describes it."""

import math
from dataclasses import asdict, fields
from typing import Any

from blockwright.bench.results import MachineResults, Problem, Result
from blockwright.core.errors import FormatError

FORMAT = "blockwright-results"
VERSION = 1

_RUN = {"host": str, "tool": str, "started": str, "machine": dict}
_LISTS = "results", "problems", "notes"


def result_as_data(own: Result) -> dict[str, Any]:
    """The last three are for other readers. Ours works them out again."""
    stored = {field.name: getattr(own, field.name) for field in fields(own)}
    derived = {"value": own.value, "spread": own.spread, "noisy": own.is_noisy}
    return stored | {"better": own.direction} | derived


def as_data(run: MachineResults) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "format_version": VERSION,
        **{name: getattr(run, name) for name in _RUN},
        "results": [result_as_data(own) for own in run.results],
        "problems": [asdict(own) for own in run.problems],
        "notes": run.notes,
    }


def is_number(value: Any, *, above: float = -math.inf) -> bool:
    return type(value) in (int, float) and max(above, -1e100) < value < 1e100


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _are_numbers(values: Any, *, above: float = -math.inf) -> bool:
    return isinstance(values, list) and all(is_number(own, above=above) for own in values)


def result_from(data: Any) -> Result:
    if not isinstance(data, dict) or not {"name", "unit", "samples"} <= set(data):
        raise FormatError("it needs a name, a unit and samples")
    own = Result(**{f.name: data[f.name] for f in fields(Result) if f.name in data})
    floor = -math.inf if own.work is None and own.better == "neither" else 1e-100
    has_samples = _are_numbers(own.samples, above=floor) and len(own.samples) > 0
    count = len(own.samples) if has_samples else 0
    checks = {
        **{
            n: _is_text(getattr(own, n)) for n in ("name", "unit", "device", "variant", "size_unit")
        },
        "samples": has_samples,
        "work": own.work is None or is_number(own.work, above=1e-100),
        "size": own.size is None or _is_count(own.size),
        "better": own.better in (None, "higher", "lower", "neither"),
        "wrong": _is_count(own.wrong),
        "facts": isinstance(own.facts, dict),
        "processes": own.processes in ((), [])
        or (
            _are_numbers(own.processes, above=0)
            and all(map(_is_count, own.processes))
            and sum(own.processes) == count
        ),
        "reference": own.reference in ((), [])
        or (_are_numbers(own.reference, above=1e-100) and len(own.reference) == count),
    }
    for name, is_right in checks.items():
        if not is_right:
            raise FormatError(f"its {name!r} cannot be {str(data[name])[:80]}")
    return own


def problem_from(data: Any) -> Problem:
    names = [own.name for own in fields(Problem)]
    if not isinstance(data, dict) or not all(_is_text(data.get(name)) for name in names):
        raise FormatError(f"it needs text for each of {', '.join(names)}")
    if data["kind"] not in ("skipped", "failed", "wrong"):
        raise FormatError(f"its 'kind' cannot be {data['kind'][:80]!r}")
    return Problem(*(data[name] for name in names))


def from_data(data: dict[str, Any], source: str) -> MachineResults:
    if data.get("format_version") != VERSION:
        raise FormatError(
            f"{source} has format version {data.get('format_version')!r}, and this release reads "
            f"version {VERSION}; upgrade Blockwright"
        )
    for name, kind in (_RUN | dict.fromkeys(_LISTS, list)).items():
        if not isinstance(data.get(name), kind):
            raise FormatError(f"{source} is damaged: {name!r} must be a {kind.__name__}")
    findings: list[Any] = []
    readers: tuple[Any, ...] = result_from, problem_from, str
    for name, read in zip(_LISTS, readers, strict=True):
        for place, entry in enumerate(data[name]):
            try:
                findings.append(read(entry))
            except FormatError as error:
                raise FormatError(f"{source} is damaged at {name}[{place}]: {error}") from None
    return MachineResults(**{name: data[name] for name in _RUN}, source=source).add(findings)
