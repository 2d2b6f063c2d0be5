"""The figures of `bench model`, as results and as tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from blockwright.bench.report.tables import table
from blockwright.bench.results import Result, counted
from blockwright.bench.sampling import as_result
from blockwright.core.units import format_bytes, format_seconds


def comparisons_as_text(rows: Sequence[Mapping[str, Any]]) -> Iterator[object]:
    made = table("Exported models", "", "ours", "other", "which is", "other / ours")
    for row in rows:
        show = format_seconds if row["unit"] == "seconds" else format_bytes
        ratio = f"{row['other'] / row['ours']:.2f}x"
        made.add_row(row["name"], show(row["ours"]), show(row["other"]), row["other_name"], ratio)
    yield made


def comparisons_as_results(rows: Sequence[Mapping[str, Any]], device: str = "cpu") -> list[Result]:
    """A figure that serves in several comparisons is given once."""
    found: dict[str, Result] = {}
    for row in rows:
        stem, unit = f"model/{row['name']}", "s" if row["unit"] == "seconds" else "B"
        gain = (
            {"gain": row["other"] / row["ours"], "peer": row["other_name"]} if unit == "s" else {}
        )
        for name, value, facts in (
            ("ours", row["ours"], gain),
            (row["other_name"], row["other"], {}),
        ):
            own = as_result(f"{stem}/{name}", value, unit=unit, device=device, facts=facts)
            found.setdefault(own.name, own)
    return list(found.values())


def user_program_as_results(found: Mapping[str, Any]) -> Iterator[Result]:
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
            variant=counted(row["threads"], "thread"),
            size=row["batch_size"],
            size_unit="at once",
            facts={name: row[name] for name in ("p99_seconds", "requests_per_second")},
        )


def user_program_as_text(found: Mapping[str, Any]) -> Iterator[object]:
    if quality := found["quality"]:
        yield "Quality: {measure} {value:.4g}, on {records:,} records\n".format(**quality)
    else:
        yield "Quality was not measured: that needs labelled text, or a language model.\n"
    headings = "threads", "batch", "samples", "median", "99th percentile", "requests/s", "records/s"
    made = table("One request at a time", *headings)
    for row in found["timings"]:
        made.add_row(
            *(str(row[key]) for key in ("threads", "batch_size", "samples")),
            *(format_seconds(row[key]) for key in ("median_seconds", "p99_seconds")),
            *(f"{row[key]:,.1f}" for key in ("requests_per_second", "records_per_second")),
        )
    yield made
