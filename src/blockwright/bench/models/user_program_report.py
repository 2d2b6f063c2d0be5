"""The figures of `bench model FILE`, as results and as tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from blockwright.bench.report.tables import make_table
from blockwright.bench.results import Result, format_count
from blockwright.core.units import format_seconds
from blockwright.tasks.scores import Score

Timings = Sequence[Mapping[str, Any]]


def as_results(
    quality: Score | None, timings: Timings, device: str, dtype: str
) -> Iterator[Result]:
    variant = "" if device == "cpu" else dtype
    if quality:
        measure, value, records = quality.measure, quality.value, len(quality.examples)
        better: Any = "neither" if value <= 0 else "lower" if measure.lower_is_better else "higher"
        facts = {"records": records}
        yield Result(
            f"program/{measure.name}",
            "",
            [value],
            device=device,
            variant=variant,
            better=better,
            facts=facts,
        )
    for row in timings:
        yield Result(
            "program/requests",
            "records/s",
            row["seconds"],
            row["batch_size"],
            device=device,
            variant=variant or format_count(row["threads"], "thread"),
            size=row["batch_size"],
            size_unit="at once",
            facts={name: row[name] for name in ("p99_seconds", "requests_per_second")},
        )


def as_tables(quality: Score | None, timings: Timings) -> Iterator[object]:
    if quality:
        measure, value, records = quality.measure, quality.value, len(quality.examples)
        yield f"Quality: {measure.name} {value:.4g}, on {records:,} records\n"
    else:
        yield "Quality was not measured: that needs labelled data, or a language model.\n"
    headings = "threads", "batch", "samples", "median", "99th percentile", "requests/s", "records/s"
    table = make_table("One request at a time", *headings)
    for row in timings:
        table.add_row(
            *(str(row[key]) for key in ("threads", "batch_size", "samples")),
            *(format_seconds(row[key]) for key in ("median_seconds", "p99_seconds")),
            *(f"{row[key]:,.1f}" for key in ("requests_per_second", "records_per_second")),
        )
    yield table
