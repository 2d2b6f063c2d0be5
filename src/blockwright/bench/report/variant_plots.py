"""Each sweep of size that several runs share, with a line for each run."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from blockwright.bench.comparing.changes import BaselineComparison, Change
from blockwright.bench.report import drawing
from blockwright.bench.report.drawing import MOST_SERIES, Plot, clean_label, render_plot
from blockwright.bench.results import Result, group_by, join_labels

_MOST_SWEEPS, _LEAST_SIZES = 60, 3

_Line = tuple[str, list[Result]]


def _list_lines(changes: Sequence[tuple[BaselineComparison, Change]]) -> list[_Line]:
    bases = {change.base.size: change.base for _, change in changes}
    lines = [(changes[0][0].base.source, list(bases.values()))]
    for own in group_by(changes, lambda pair: id(pair[0])).values():
        lines.append((own[0][0].new.source, [change.new for _, change in own]))
    names = [Path(source).name for source, _ in lines]
    is_clear = len(set(names)) == len(names)
    return [
        (name if is_clear else line[0], line[1]) for name, line in zip(names, lines, strict=True)
    ]


def _draw_sweep(number: int, lines: Sequence[_Line], binary: bool) -> Iterator[Plot]:
    first = lines[0][1][0]
    figures = {"Latency": ("s", "seconds")} if first.is_one_call else {}
    if first.unit != "s":
        figures["Bandwidth" if first.unit == "B/s" else "Rate"] = first.unit, "value"
    for title, (unit, field) in figures.items():
        axes = drawing.new_axes("Size", title)
        for (label, results), marker in zip(lines[:MOST_SERIES], "os^Dv<>P", strict=False):
            points = sorted(
                (one.size, getattr(one, field)) for one in results if getattr(one, field)
            )
            if points:
                axes.plot(*zip(*points, strict=True), marker=marker, label=clean_label(label))
        drawing.set_size_axis(axes, [one.size or 1 for one in lines[0][1]], first.size_unit)
        if unit == "s":
            drawing.set_log_y(axes, unit)
        else:
            axes.set_ylim(bottom=0)
            drawing.format_ticks(axes.yaxis, unit, binary=binary)
        left_out = f"the first {MOST_SERIES} of {len(lines)} runs" * (len(lines) > MOST_SERIES)
        name = f"compared-{number}-{title.lower()}"
        is_per_message = unit == "s" and first.name.startswith("rocshmem/")
        remark = "for one message, and not for a pass over the volume" * is_per_message
        caption = join_labels(first.variant, first.device, remark, left_out)
        yield render_plot(axes, name, f"{title} of {first.name}", caption)


def draw(comparisons: Sequence[BaselineComparison], *, binary: bool) -> tuple[list[Plot], int]:
    """The sweeps that changed most, and how many more there are."""
    sized = [(one, change) for one in comparisons for change in one.changes if change.base.size]
    groups = group_by(sized, lambda pair: pair[1].base.key[:3]).values()
    sweeps = [group for group in groups if len({one.base.size for _, one in group}) >= _LEAST_SIZES]
    sweeps.sort(
        key=lambda group: -max(abs(math.log1p(max(one.slowdown, -0.99))) for _, one in group)
    )
    with drawing.plot_style():
        drawn = (
            _draw_sweep(n, _list_lines(one), binary)
            for n, one in enumerate(sweeps[:_MOST_SWEEPS], 1)
        )
        return [plot for plots in drawn for plot in plots], max(len(sweeps) - _MOST_SWEEPS, 0)
