"""The look that the plots share, and their way to SVG."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
from cycler import cycler
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from blockwright.bench.report.tables import printable
from blockwright.core.units import format_quantity

# Okabe and Ito's colours, which stay apart for the colour-blind.
COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31"
GREY = "#667085"
MOST_SERIES = len(COLOURS)

_LONGEST_LABEL = 56
_STYLE: Any = {
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 10.5,
    "grid.color": "#e4e7ec",
    "legend.fontsize": 9.5,
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "svg.hashsalt": "blockwright",
    "text.parse_math": False,  # A name from a log may hold dollar signs.
}


class Plot(NamedTuple):
    name: str
    title: str
    caption: str
    svg: bytes


@contextmanager
def plot_style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def new_axes(x_label: str, y_label: str) -> Any:
    axes = Figure(layout="constrained").add_subplot()
    axes.set(xlabel=x_label, ylabel=y_label)
    return axes


def clean_label(text: str) -> str:
    text = printable(text).lstrip("_")  # The legend leaves out what starts with one.
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 3]}..."


def format_ticks(axis: Any, unit: str, *, binary: bool = False) -> None:
    axis.set_major_formatter(FuncFormatter(lambda v, _: format_quantity(v, unit, binary=binary)))
    axis.set_minor_formatter(NullFormatter())


def set_log_y(axes: Any, unit: str, *, binary: bool = False) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 500 * low else (1,)))
    format_ticks(axes.yaxis, unit, binary=binary)


def set_size_axis(axes: Any, sizes: Sequence[int], unit: str) -> None:
    axes.set_xscale("log", base=2)
    low, high = min(sizes).bit_length() - 1, max(sizes).bit_length() - 1
    axes.set_xticks([2**power for power in range(low, high + 1, (high - low) // 5 + 1)])
    format_ticks(axes.xaxis, "B" if unit == "B" else "", binary=True)


def render_plot(axes: Any, name: str, title: str, caption: str) -> Plot:
    figure, entries = axes.figure, len(axes.get_legend_handles_labels()[1])
    if entries:
        figure.legend(loc="outside lower left")
    figure.set_size_inches(5.6, 3.7 + 0.2 * entries)
    figure.savefig(svg := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator")))
    return Plot(name, title, caption, svg.getvalue())
