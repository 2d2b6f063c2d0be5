"""The report's plots. Each is drawn only if the results allow it."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from matplotlib.ticker import FuncFormatter, PercentFormatter

from blockwright.bench.report import drawing
from blockwright.bench.report.drawing import GREY, MOST_SERIES, Plot, clean_label, render_plot
from blockwright.bench.report.result_tables import numbers_in
from blockwright.bench.results import MachineResults, Result, group_by, join_labels
from blockwright.core.units import format_quantity

_MOST_POINTS = 400


def _positive_fact(result: Result, fact: str) -> float | None:
    return next((value for value in numbers_in(result, fact) if value > 1e-100), None)


def _roofs(results: Sequence[Result]) -> list[tuple[str, float]]:
    """The best triad on the smallest arrays, and on the largest."""
    triads = [r for r in results if r.name.startswith("memory/triad") and r.size]
    sizes = [result.size or 0 for result in triads]
    ends = {min(sizes): "cache", max(sizes): "memory"} if sizes else {}
    return [(name, max(r.value for r in triads if r.size == size)) for size, name in ends.items()]


def _draw_roofline(device: str, results: Sequence[Result], binary: bool) -> Iterator[Plot]:
    name = "compute/float32" if device == "cpu" else "compute/bfloat16"
    peak = max((result.value for result in results if result.name == name), default=0)
    kernels = [result for result in results if _positive_fact(result, "bytes") and result.work]
    if not (peak and kernels and (roofs := _roofs(results))):
        return
    axes = drawing.new_axes("FLOPs for each byte moved", "")
    intensities = {id(r): (r.work or 1) / (_positive_fact(r, "bytes") or 1) for r in kernels}
    left = min(*intensities.values(), *(peak / rate for _, rate in roofs)) / 3
    right = 2 * max(*intensities.values(), *(peak / rate for _, rate in roofs))
    for (level, rate), style in zip(reversed(roofs), ("-", ":"), strict=False):
        text = f"From {level}, {format_quantity(rate, 'B/s', binary=binary)}"
        axes.plot(
            [left, peak / rate, right], [left * rate, peak, peak], style, color=GREY, label=text
        )
    top = f"Peak, {format_quantity(peak, 'FLOP/s')}"
    axes.annotate(top, (right, peak), (0, 5), textcoords="offset points", ha="right", color=GREY)
    families = group_by(
        kernels, lambda result: ", ".join(re.findall(r"^\w+|\d+x\d+(?= blocks)", result.name))
    )
    for (family, group), marker in zip(families.items(), "os^Dv<>P", strict=False):
        points = [intensities[id(result)] for result in group], [result.value for result in group]
        axes.scatter(*points, marker=marker, alpha=0.8, zorder=3, label=clean_label(family))
    axes.set_xscale("log")
    drawing.format_ticks(axes.xaxis, "")
    lowest = min(peak / 8, *(result.value / 1.5 for result in kernels))
    axes.set_ylim(lowest, 1.5 * max(peak, *(result.value for result in kernels)))
    drawing.set_log_y(axes, "FLOP/s")
    caption = (
        "Each point is one of our kernels, counting only the blocks present. The roofs are the "
        "measured peak and triad. A kernel whose data stays in a cache can pass the memory's roof."
    )
    yield render_plot(axes, f"roofline-{device}", f"Roofline of {device}", caption)


def break_even(points: Sequence[tuple[float, float]]) -> float | None:
    """The sparsity at which the time, taken as straight between points, meets the dense time."""
    for (left, before), (right, after) in pairwise(sorted(points)):
        if before < 1 <= after:
            return left + (right - left) * (1 / before - 1) / (1 / before - 1 / after)
    return None


def _draw_speed_up(device: str, results: Sequence[Result]) -> Iterator[Plot]:
    known = [r for r in results if _positive_fact(r, "over_dense") and _positive_fact(r, "density")]
    series = {
        name: sorted(
            (1 - numbers_in(r, "density")[0], numbers_in(r, "over_dense")[0]) for r in group
        )
        for name, group in group_by(known, lambda result: str(result.facts.get("series"))).items()
        if len(group) > 1
    }
    if not series:
        return
    axes = drawing.new_axes("Sparsity", "Speed-up over dense PyTorch")
    axes.axhline(1, color=GREY, linestyle="--", linewidth=1)
    for name, points in list(series.items())[:MOST_SERIES]:
        even = break_even(points)
        ending = "always ahead" if min(gain for _, gain in points) >= 1 else "never ahead"
        text = f"{clean_label(name)}: {ending if even is None else f'even at {even:.0%}'}"
        (line,) = axes.plot(*zip(*points, strict=True), marker="o", label=text)
        if even is not None:
            axes.plot(
                [even], [1], "D", color=line.get_color(), markerfacecolor="white", markersize=8
            )
    axes.set_xlim(-0.03, 1)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(bottom=min(0.8, 0.8 * min(gain for line in series.values() for _, gain in line)))
    drawing.set_log_y(axes, "")
    axes.yaxis.set_major_formatter(FuncFormatter(lambda gain, _: f"{gain:g}x"))
    caption = "The sparse linear layer pays above the dashed line. Diamonds mark where that starts."
    caption += _note_omitted(len(series))
    yield render_plot(axes, f"speed-up-{device}", f"Speed-up against sparsity on {device}", caption)


def _note_omitted(count: int) -> str:
    return f" The first {MOST_SERIES} of {count} series are drawn." if count > MOST_SERIES else ""


def _draw_curves(
    results: Sequence[Result], prefix: str, x_label: str, y_label: str, binary: bool
) -> Any:
    """Axes with a line for each sweep of size whose name starts so, and a remark. Or None."""
    chosen = [r for r in results if r.name.startswith(prefix) and r.size and r.value > 0]
    chosen = [result for result in chosen if result.unit == chosen[0].unit]
    curves = [c for c in group_by(chosen, lambda result: result.key[:3]).values() if len(c) > 1]
    if not curves:
        return None
    axes, curves = drawing.new_axes(x_label, y_label), sorted(curves, key=len, reverse=True)
    has_devices = len({result.device for result in chosen}) > 1
    for curve in curves[:MOST_SERIES]:
        first, step = curve[0], math.ceil(len(curve) / _MOST_POINTS)
        name = first.name.removeprefix(prefix).strip("/").replace("_", " ")
        name = re.sub(r" others (\d+)/(.*)", r"\2, with the other sides \1", name)
        label = clean_label(join_labels(name, first.variant, first.device * has_devices))
        points = sorted((result.size, result.value) for result in curve)[::step]
        axes.plot(*zip(*points, strict=True), marker="o", label=label)
    drawing.set_size_axis(axes, [result.size or 1 for result in chosen], chosen[0].size_unit)
    if chosen[0].unit == "s":
        drawing.set_log_y(axes, "s")
    else:
        axes.set_ylim(bottom=0)
        drawing.format_ticks(axes.yaxis, chosen[0].unit, binary=binary)
    return axes, _note_omitted(len(curves))


def _mark_caches(axes: Any, machine: dict[str, Any]) -> None:
    cpu = machine.get("cpu")
    sizes = cpu.get("cache_bytes") if isinstance(cpu, dict) else None
    for level, size in sizes.items() if isinstance(sizes, dict) else ():
        if type(size) is int and axes.get_xlim()[0] < size < axes.get_xlim()[1]:
            axes.axvline(size, color=GREY, linestyle=":", linewidth=1)
            top = axes.get_xaxis_transform()
            axes.text(size, 1, clean_label(level), transform=top, ha="center", va="bottom")


def _draw_sustained(results: Sequence[Result]) -> Iterator[Plot]:
    loads = [r for r in results if r.work and len(numbers_in(r, "at")) == len(r.samples)]
    if loads:
        axes = drawing.new_axes("Seconds", "")
        for result in loads[:MOST_SERIES]:
            rates = [(result.work or 0) / seconds for seconds in result.samples]
            label = clean_label(f"{result.device}, {result.name}")
            axes.plot(numbers_in(result, "at"), rates, label=label)
        axes.set(xlim=(0, None), ylim=(0, 1.1 * axes.get_ylim()[1]))
        drawing.format_ticks(axes.yaxis, "FLOP/s")
        caption = "Dense products without a break. A line that sags is a device that throttles."
        caption += _note_omitted(len(loads))
        yield render_plot(axes, "sustained", "Under sustained load", caption)


_SWEEPS = (
    ("staircase", "latency/chase", "The cache staircase", "Working set", "Time for one load",
     "Each load needs the last one's result. The time steps up as the data outgrows each cache."),
    ("memory", "memory/", "Memory bandwidth", "Size of each array", "",
     "STREAM's kernels. The triad has three arrays."),
    ("collectives", "collectives/", "Bandwidth by message size", "Message", "Bus bandwidth",
     "Small messages pay for latency, and large ones show what the links can carry."),
    ("rocshmem", "rocshmem/", "rocSHMEM by message size", "Message", "", "From rocSHMEM's logs."),
    ("transfer", "transfer/", "Copies by size", "Size", "", "To and from each device."),
    *(
        (f"gemm-{axis}", f"gemm/sweep of {axis},", f"Dense product as {axis} varies", axis, "",
         "An m x k matrix times a k x n one, beside the peers installed.")
        for axis in "mnk"
    ),
)  # fmt: skip


def draw(machine_results: MachineResults, *, binary: bool) -> list[Plot]:
    plots: list[Plot] = []
    devices = group_by(machine_results.results, lambda result: result.device)
    # A machine's GPUs are alike, so the first stands for all.
    first_gpu = min((name for name in devices if re.fullmatch(r"cuda:\d+", name)), default="")
    with drawing.plot_style():
        for device in ("cpu", first_gpu):
            plots += _draw_speed_up(device, devices.get(device, ()))
            plots += _draw_roofline(device, devices.get(device, ()), binary)
        for name, prefix, title, x_label, y_label, caption in _SWEEPS:
            if drawn := _draw_curves(machine_results.results, prefix, x_label, y_label, binary):
                if name == "staircase":
                    _mark_caches(drawn[0], machine_results.machine)
                plots.append(render_plot(drawn[0], name, title, caption + drawn[1]))
        plots += _draw_sustained(machine_results.results)
    return plots
