"""The tables of `bench model`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from blockwright.bench.tables import table
from blockwright.core.units import format_bytes, format_seconds


def comparisons_as_text(rows: Sequence[Mapping[str, Any]]) -> Iterator[object]:
    made = table("Exported models", "", "ours", "other", "which is", "other / ours")
    for row in rows:
        show = format_seconds if row["unit"] == "seconds" else format_bytes
        ratio = f"{row['other'] / row['ours']:.2f}x"
        made.add_row(row["name"], show(row["ours"]), show(row["other"]), row["other_name"], ratio)
    yield made


def own_program_as_text(found: Mapping[str, Any]) -> Iterator[object]:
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
