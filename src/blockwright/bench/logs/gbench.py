"""Google Benchmark's JSON."""

import re
from collections.abc import Iterator
from pathlib import PureWindowsPath
from typing import Any

from blockwright.bench.logs.log_text import Log
from blockwright.bench.result_json import is_number
from blockwright.bench.results import Finding, MachineResults, Problem, Result, settings_as_facts
from blockwright.core.units import scale_of

TOOL = "Google Benchmark"
MARK = re.compile(r'"(?:benchmarks|context)"')
JSON_KEY = "benchmarks"


def find_faults(log: Log) -> Iterator[Problem]:
    return log.find_faults("gbench", "cpu")


def _rows_as_findings(
    name: str, rows: list[dict[str, Any]], facts: dict[str, Any]
) -> Iterator[Finding]:
    rows = [row for row in rows if is_number(row["real_time"], above=1e-90)]
    if not rows:
        yield Problem(name, "failed", "its time is not a positive number")
        return
    seconds = [row["real_time"] * scale_of(row.get("time_unit", "ns"))[0] for row in rows]
    yield Result(name, "s", seconds, facts=facts)
    rates: Any = [row.get("bytes_per_second") for row in rows]
    if all(is_number(rate, above=1e-90) for rate in rates):
        yield Result(f"{name}/bandwidth", "B/s", rates, facts=facts)


def read(data: dict[str, Any], machine_results: MachineResults) -> Iterator[Finding]:
    context = data.get("context", {})
    machine_results.add_host(str(context.get("host_name", "")))
    # This class splits at either kind of slash.
    facts = settings_as_facts({"executable": PureWindowsPath(context.get("executable", "")).name})
    groups: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for row in data["benchmarks"]:
        name = f"gbench/{row.get('run_name') or row['name']}"
        if row.get("error_occurred"):
            yield Problem(name, "failed", str(row.get("error_message", "it gave an error")))
        elif row.get("skipped"):
            yield Problem(name, "skipped", str(row.get("skip_message", "it was skipped")))
        else:
            aggregate = row["aggregate_name"] if row.get("run_type") == "aggregate" else ""
            # Old files mark an aggregate only by its name.
            stem, _, suffix = name.rpartition("_")
            is_old = "run_type" not in row and stem in groups
            if is_old and suffix in ("mean", "median", "stddev", "cv"):
                name, aggregate = stem, suffix
            if "real_time" in row or not aggregate:
                groups.setdefault(name, {}).setdefault(aggregate, []).append(row)
    for name, by_aggregate in groups.items():
        if rows := by_aggregate.get("") or by_aggregate.get("median") or by_aggregate.get("mean"):
            yield from _rows_as_findings(name, rows, facts)
