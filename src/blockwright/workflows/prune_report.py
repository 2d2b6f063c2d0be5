"""The results of `blockwright prune` as tables."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.table import Table

from blockwright.bench.report.tables import make_table
from blockwright.core.units import format_bytes, format_seconds
from blockwright.formats.texts import count_of
from blockwright.tasks import measures_by_name
from blockwright.workflows.quality import AGREEMENT_SUFFIX

_MOST_NAMED = 3


def _describe_batch(row: dict[str, Any], unit: str = "") -> str:
    count, tokens = row["texts"], row["tokens_per_text"]
    return f"{count} x {tokens}{unit}" if tokens else count_of(count, "picture")


def as_text(result: dict[str, Any]) -> Iterator[Table | str]:
    held_out, recovery = result["judged_on"], result["recovery"]
    grain = (
        "in {}x{} blocks".format(*result["block"]) if result["block"] else "by heads and neurons"
    )
    summary = f"{result['model']}: {result['sparsity']:.1%} sparse {grain}"
    summary += f", calibrated on {result['calibration_tokens']:,} tokens"
    if recovery:
        summary += f", then recovered for {recovery['steps']:,} steps"
    yield summary
    if "model_sparsity" in result:  # a folder from the first release lacks it
        rows = [*result["layers"], *result["other_parameters"]]
        dense_rows = (
            row for row in rows if row["weights"] == row["kept_weights"] and not row["block"]
        )
        largest = sorted(dense_rows, key=lambda row: -row["weights"])[:_MOST_NAMED]
        named = ", ".join(f"{row['name']} ({row['note']})" for row in largest)
        yield (
            f"That is {result['model_sparsity']:.1%} of all its weights."
            + f" The largest dense ones are in {named}." * bool(named)
        )
    if result["sparsity"] < result["asked_sparsity"] - 0.01:
        yield (
            f"That is short of {result['asked_sparsity']:.1%}: either --max-drop stopped it, "
            "or the blocks are too large for these layers."
        )
    table = make_table("", "", "dense", "sparse", "gain")
    shares = {name for name, measure in measures_by_name().items() if measure.is_share}
    for score in result["quality"]:
        spec = ".1%" if score["measure"].removesuffix(AGREEMENT_SUFFIX) in shares else ".4g"
        table.add_row(
            score["measure"], *(format(score[side], spec) for side in ("dense", "sparse"))
        )
    for timing in result["timings"]:
        dense, sparse = timing["dense_seconds"], timing["sparse_seconds"]
        title = f"{timing['what']}, {_describe_batch(timing, ' tokens')}"
        table.add_row(
            title, format_seconds(dense), format_seconds(sparse), f"{dense / sparse:.2f}x"
        )
    dense, sparse = result["size"]["dense_bytes"], result["size"]["sparse_bytes"]
    table.add_row("size", format_bytes(dense), format_bytes(sparse), f"{dense / sparse:.2f}x")
    yield table
    source = "held out of --data" if held_out["held_out_of_data"] else "of --eval"
    yield f"Quality is on {held_out['examples']:,} examples {source}. Threads: {result['threads']}."
    for option, count in result.get("truncated_texts", {}).items():
        if count:
            yield f"Texts of {option} cut at --max-length {result['max_length']}: {count:,}."


def predictions_as_text(predictions: Sequence[dict[str, Any]]) -> Iterator[Table | str]:
    headings = "tokens", "block", "sparsity", "dense", "sparse", "whole model", "its layers", "size"
    table = make_table("Predicted for this machine", *headings)
    for row in sorted(predictions, key=lambda row: row["texts"]):
        table.add_row(
            _describe_batch(row),
            "{}x{}".format(*row["block"]),
            f"{row['sparsity']:.0%}",
            format_seconds(row["dense_seconds"]),
            format_seconds(row["sparse_seconds"]),
            f"{row['dense_seconds'] / row['sparse_seconds']:.2f}x",
            f"{row['dense_layers_seconds'] / max(row['sparse_layers_seconds'], 1e-12):.2f}x",
            format_bytes(row["sparse_bytes"]),
        )
    yield table
    yield (
        f"The dense model is {format_bytes(predictions[0]['dense_bytes'])}. "
        "This says nothing of quality, which larger blocks and more sparsity both cost."
    )
