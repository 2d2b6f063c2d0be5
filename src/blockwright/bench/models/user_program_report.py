"""The figures of `bench model FILE`, as results and as tables."""

from collections.abc import Iterator, Mapping
from typing import Any

from blockwright.bench.report.tables import make_table
from blockwright.bench.results import Result, format_count
from blockwright.core.units import format_seconds


def as_results(found: Mapping[str, Any]) -> Iterator[Result]:
    if quality := found["quality"]:
        name, value = quality["measure"], quality["value"]
        better: Any = "neither" if value <= 0 else "lower" if name == "perplexity" else "higher"
        facts = {"records": quality["records"]}
        yield Result(f"program/{name}", "", [value], better=better, facts=facts)
    for row in found["timings"]:
        yield Result(
            "program/requests",
            "records/s",
            row["seconds"],
            row["batch_size"],
            variant=format_count(row["threads"], "thread"),
            size=row["batch_size"],
            size_unit="at once",
            facts={name: row[name] for name in ("p99_seconds", "requests_per_second")},
        )


def as_tables(found: Mapping[str, Any]) -> Iterator[object]:
    if quality := found["quality"]:
        yield "Quality: {measure} {value:.4g}, on {records:,} records\n".format(**quality)
    else:
        yield "Quality was not measured: that needs labelled text, or a language model.\n"
    headings = "threads", "batch", "samples", "median", "99th percentile", "requests/s", "records/s"
    made = make_table("One request at a time", *headings)
    for row in found["timings"]:
        made.add_row(
            *(str(row[key]) for key in ("threads", "batch_size", "samples")),
            *(format_seconds(row[key]) for key in ("median_seconds", "p99_seconds")),
            *(f"{row[key]:,.1f}" for key in ("requests_per_second", "records_per_second")),
        )
    yield made
