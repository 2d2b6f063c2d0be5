"""The page of `optimize --report`."""

from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from typing import Any

from blockwright.bench.report.drawing import COLOURS, GREY, Plot, new_axes, plot_style, render_plot
from blockwright.bench.report.page import render_page
from blockwright.bench.report.tables import ReportTable
from blockwright.core.files import PathLike, write_bytes


def _plot_candidates(report: Any) -> Plot:
    first = report.candidates[0]
    unit = "%" if first.quality.is_relative else "points"
    axes = new_axes("Speed, as a multiple of float32's", f"Drop in {first.quality.measure}, {unit}")
    axes.axhline(100 * report.max_drop, color=GREY, linestyle="--", label="The budget")
    labels = ["Within the budget", "Over it, with its margin", "Chosen"]
    for number, candidate in enumerate(report.candidates, 1):
        kind = 2 if candidate is report.chosen else int(not candidate.is_within_budget)
        speed, drop = candidate.throughput / first.throughput, 100 * candidate.quality.drop
        axes.vlines(speed, *(100 * end for end in candidate.quality.interval), color=COLOURS[kind])
        style = {"color": COLOURS[kind], "markersize": 13 if kind == 2 else 6}
        axes.plot(speed, drop, "ox*"[kind], label=labels[kind], **style)
        axes.annotate(str(number), (speed, drop), (7, -3), textcoords="offset points")
        labels[kind] = ""
    caption = "Each candidate has its number in the table, and its drop's 95% interval."
    return render_plot(axes, "candidates", "Speed against quality", caption)


def _plot_layers(layers: Sequence[tuple[str, str, int, int]], whose: str) -> Plot:
    axes = new_axes("Layer", "Share that is left, %")
    kinds = sorted({kind for _, kind, *_ in layers})
    for side, (units, colour) in enumerate(zip(kinds, COLOURS, strict=False)):
        rows, width = (
            [(kept, had) for _, kind, kept, had in layers if kind == units],
            0.8 / len(kinds),
        )
        places = [number + width * (side + 0.5) - 0.4 for number in range(1, len(rows) + 1)]
        shares = [100 * kept / had for kept, had in rows]
        bars = axes.bar(places, shares, 0.95 * width, color=colour, label=units.capitalize())
        if units != "weights":
            axes.bar_label(bars, [kept for kept, _ in rows], fontsize=8, rotation=90, padding=3)
    axes.set(ylim=(0, 115), yticks=range(0, 101, 25))
    axes.xaxis.get_major_locator().set_params(integer=True)
    caption = f"The bars show the {' and the '.join(kinds)} of the chosen {whose}."
    return render_plot(axes, "layers", "What is left of each layer", caption)


def _draw(report: Any) -> Iterator[Plot]:
    with plot_style():
        if report.chosen:
            yield _plot_candidates(report)
            if cascade := report.chosen.cascade:
                yield _plot_layers(report.candidates[cascade.first].layers, "file's first stage")
            elif report.chosen.layers:
                yield _plot_layers(report.chosen.layers, "file")


def write_page(
    model: str, lines: Iterable[str], tables: Sequence[ReportTable], report: Any, path: PathLike
) -> None:
    template = (resources.files(__package__) / "page.html.in").read_text("utf-8")
    parts = {"heading": f"Optimising {model}", "lines": list(lines), "tables": tables}
    write_bytes(path, render_page(template, plots=list(_draw(report)), **parts))
