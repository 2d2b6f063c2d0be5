"""The file format of results. Its keys are the fields of the classes in `results.py`."""

import math
from dataclasses import asdict, fields
from typing import Any

from blockwright.bench.results import MachineResults, Problem, Result
from blockwright.core.errors import FormatError

FORMAT = "blockwright-results"
VERSION = 1

_HEADER_TYPES = {"host": str, "tool": str, "started": str, "machine": dict}
_TEXT_FIELDS = "name", "unit", "device", "variant", "size_unit"
_LISTS = "results", "problems", "notes"


def result_as_data(result: Result) -> dict[str, Any]:
    """The derived keys are for other programs. Our reader works them out again."""
    stored = {field.name: getattr(result, field.name) for field in fields(result)}
    derived = {"value": result.value, "spread": result.spread, "noisy": result.is_noisy}
    return stored | {"better": result.direction} | derived


def as_data(machine_results: MachineResults) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "format_version": VERSION,
        **{name: getattr(machine_results, name) for name in _HEADER_TYPES},
        "results": [result_as_data(result) for result in machine_results.results],
        "problems": [asdict(problem) for problem in machine_results.problems],
        "notes": machine_results.notes,
    }


def is_number(value: Any, *, above: float = -math.inf) -> bool:
    return type(value) in (int, float) and max(above, -1e100) < value < 1e100


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _are_numbers(values: Any, *, above: float = -math.inf) -> bool:
    return isinstance(values, list) and all(is_number(value, above=above) for value in values)


def parse_result(data: Any) -> Result:
    if not isinstance(data, dict) or not {"name", "unit", "samples"} <= set(data):
        raise FormatError("it needs a name, a unit and samples")
    result = Result(**{f.name: data[f.name] for f in fields(Result) if f.name in data})
    floor = -math.inf if result.work is None and result.better == "neither" else 1e-100
    has_samples = _are_numbers(result.samples, above=floor) and len(result.samples) > 0
    count = len(result.samples) if has_samples else 0
    checks = {
        **{name: _is_text(getattr(result, name)) for name in _TEXT_FIELDS},
        "samples": has_samples,
        "work": result.work is None or is_number(result.work, above=1e-100),
        "size": result.size is None or _is_count(result.size),
        "better": result.better in (None, "higher", "lower", "neither"),
        "wrong": _is_count(result.wrong),
        "facts": isinstance(result.facts, dict),
        "processes": result.processes in ((), [])
        or (
            _are_numbers(result.processes, above=0)
            and all(map(_is_count, result.processes))
            and sum(result.processes) == count
        ),
        "reference": result.reference in ((), [])
        or (_are_numbers(result.reference, above=1e-100) and len(result.reference) == count),
    }
    for name, is_right in checks.items():
        if not is_right:
            raise FormatError(f"its {name!r} cannot be {str(data[name])[:80]}")
    return result


def parse_problem(data: Any) -> Problem:
    names = [field.name for field in fields(Problem)]
    if not isinstance(data, dict) or not all(_is_text(data.get(name)) for name in names):
        raise FormatError(f"it needs text for each of {', '.join(names)}")
    if data["kind"] not in ("skipped", "failed", "wrong"):
        raise FormatError(f"its 'kind' cannot be {data['kind'][:80]!r}")
    return Problem(*(data[name] for name in names))


def parse_machine_results(data: dict[str, Any], source: str) -> MachineResults:
    if data.get("format_version") != VERSION:
        raise FormatError(
            f"{source} has format version {data.get('format_version')!r}, and this release reads "
            f"version {VERSION}; upgrade Blockwright"
        )
    for name, expected_type in (_HEADER_TYPES | dict.fromkeys(_LISTS, list)).items():
        if not isinstance(data.get(name), expected_type):
            raise FormatError(f"{source} is damaged: {name!r} must be a {expected_type.__name__}")
    findings: list[Any] = []
    readers: tuple[Any, ...] = parse_result, parse_problem, str
    for name, read in zip(_LISTS, readers, strict=True):
        for index, element in enumerate(data[name]):
            try:
                findings.append(read(element))
            except FormatError as error:
                raise FormatError(f"{source} is damaged at {name}[{index}]: {error}") from None
    header = {name: data[name] for name in _HEADER_TYPES}
    return MachineResults(**header, source=source).add(findings)
