"""The results of `blockwright prune` as tables."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.table import Table

from blockwright.bench.report.tables import make_table
from blockwright.core.units import format_bytes, format_seconds

_SHARES = ("accuracy", "agreement", "top-10 overlap")


def as_text(result: dict[str, Any]) -> Iterator[Table | str]:
    judged, recovery = result["judged_on"], result["recovery"]
    summary = "{model}: {sparsity:.1%} sparse in {block[0]}x{block[1]} blocks".format(**result)
    summary += f", calibrated on {result['calibration_tokens']:,} tokens"
    if recovery:
        summary += f", then recovered for {recovery['steps']:,} steps"
    yield summary
    if result["sparsity"] < result["asked_sparsity"] - 0.01:
        yield (
            f"That is short of {result['asked_sparsity']:.1%}: either --max-drop stopped it, "
            "or the blocks are too large for these layers."
        )
    rows = make_table("", "", "dense", "sparse", "gain")
    for score in result["quality"]:
        form = ".1%" if score["measure"] in _SHARES else ".4g"
        rows.add_row(score["measure"], *(format(score[side], form) for side in ("dense", "sparse")))
    for timing in result["timings"]:
        dense, sparse = timing["dense_seconds"], timing["sparse_seconds"]
        title = "{what}, {texts} x {tokens_per_text} tokens".format(**timing)
        rows.add_row(title, format_seconds(dense), format_seconds(sparse), f"{dense / sparse:.2f}x")
    dense, sparse = result["size"]["dense_bytes"], result["size"]["sparse_bytes"]
    rows.add_row("size", format_bytes(dense), format_bytes(sparse), f"{dense / sparse:.2f}x")
    yield rows
    source = "held out of --data" if judged["held_out_of_data"] else "of --eval"
    yield f"Quality is on {judged['examples']:,} examples {source}. Threads: {result['threads']}."


def predictions_as_text(predictions: Sequence[dict[str, Any]]) -> Iterator[Table | str]:
    headings = "tokens", "block", "sparsity", "dense", "sparse", "whole model", "its layers", "size"
    rows = make_table("Predicted for this machine", *headings)
    for p in sorted(predictions, key=lambda p: p["texts"]):
        rows.add_row(
            "{texts} x {tokens_per_text}".format(**p),
            "{}x{}".format(*p["block"]),
            f"{p['sparsity']:.0%}",
            format_seconds(p["dense_seconds"]),
            format_seconds(p["sparse_seconds"]),
            f"{p['dense_seconds'] / p['sparse_seconds']:.2f}x",
            f"{p['dense_layers_seconds'] / max(p['sparse_layers_seconds'], 1e-12):.2f}x",
            format_bytes(p["sparse_bytes"]),
        )
    yield rows
    yield (
        f"The dense model is {format_bytes(predictions[0]['dense_bytes'])}. "
        "This says nothing of quality, which larger blocks and more sparsity both cost."
    )
