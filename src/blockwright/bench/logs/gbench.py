"""Google Benchmark's JSON."""

from collections.abc import Iterator
from typing import Any

from blockwright.bench.result_json import is_number
from blockwright.bench.results import Finding, MachineResults, Problem, Result
from blockwright.core.units import scale_of

TOOL = "Google Benchmark"


def recognises(data: dict[str, Any]) -> bool:
    return "benchmarks" in data


def _results(name: str, entries: list[dict[str, Any]]) -> Iterator[Finding]:
    entries = [own for own in entries if is_number(own["real_time"], above=1e-90)]
    if not entries:
        yield Problem(name, "failed", "its time is not a positive number")
        return
    seconds = [own["real_time"] * scale_of(own.get("time_unit", "ns"))[0] for own in entries]
    yield Result(name, "s", seconds)
    rates: Any = [own.get("bytes_per_second") for own in entries]
    if all(is_number(own, above=1e-90) for own in rates):
        yield Result(f"{name}/bandwidth", "B/s", rates)


def read(data: dict[str, Any], run: MachineResults) -> Iterator[Finding]:
    run.host = str(data.get("context", {}).get("host_name", ""))
    groups: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for entry in data["benchmarks"]:
        name = f"gbench/{entry.get('run_name') or entry['name']}"
        if entry.get("error_occurred"):
            yield Problem(name, "failed", str(entry.get("error_message", "it gave an error")))
        elif entry.get("skipped"):
            yield Problem(name, "skipped", str(entry.get("skip_message", "it was skipped")))
        else:
            kind = entry["aggregate_name"] if entry.get("run_type") == "aggregate" else ""
            # Old files mark an aggregate only by its name.
            stem, _, suffix = name.rpartition("_")
            is_old = "run_type" not in entry and stem in groups
            if is_old and suffix in ("mean", "median", "stddev", "cv"):
                name, kind = stem, suffix
            if "real_time" in entry or not kind:
                groups.setdefault(name, {}).setdefault(kind, []).append(entry)
    for name, kinds in groups.items():
        if entries := kinds.get("") or kinds.get("median") or kinds.get("mean"):
            yield from _results(name, entries)
