"""The report's plots. Each is drawn only if the results allow it."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from matplotlib.ticker import FuncFormatter, PercentFormatter

from blockwright.bench.comparing.matching import grouped
from blockwright.bench.report import drawing
from blockwright.bench.report.drawing import GREY, MOST_SERIES, Plot, finished, label, new_axes
from blockwright.bench.report.result_tables import numbers_in
from blockwright.bench.results import MachineResults, Result
from blockwright.core.units import format_quantity

_MOST_POINTS = 400


def _positive(own: Result, fact: str) -> float | None:
    return next((value for value in numbers_in(own, fact) if value > 1e-100), None)


def _roofs(results: Sequence[Result]) -> list[tuple[str, float]]:
    """The best triad on the smallest arrays, and on the largest."""
    triads = [own for own in results if own.name.startswith("memory/triad") and own.size]
    sizes = [own.size or 0 for own in triads]
    ends = {min(sizes): "cache", max(sizes): "memory"} if sizes else {}
    return [(name, max(r.value for r in triads if r.size == size)) for size, name in ends.items()]


def _roofline(device: str, results: Sequence[Result], binary: bool) -> Iterator[Plot]:
    name = "compute/float32" if device == "cpu" else "compute/bfloat16"
    peak = max((own.value for own in results if own.name == name), default=0)
    kernels = [own for own in results if _positive(own, "bytes") and own.work]
    if not (peak and kernels and (roofs := _roofs(results))):
        return
    axes = new_axes("FLOPs for each byte moved", "")
    intensities = {id(own): (own.work or 1) / (_positive(own, "bytes") or 1) for own in kernels}
    left = min(*intensities.values(), *(peak / rate for _, rate in roofs)) / 3
    right = 2 * max(*intensities.values(), *(peak / rate for _, rate in roofs))
    for (level, rate), style in zip(reversed(roofs), ("-", ":"), strict=False):
        text = f"From {level}, {format_quantity(rate, 'B/s', binary=binary)}"
        axes.plot(
            [left, peak / rate, right], [left * rate, peak, peak], style, color=GREY, label=text
        )
    top = f"Peak, {format_quantity(peak, 'FLOP/s')}"
    axes.annotate(top, (right, peak), (0, 5), textcoords="offset points", ha="right", color=GREY)
    kinds = grouped(
        kernels, lambda own: ", ".join(re.findall(r"^\w+|\d+x\d+(?= blocks)", own.name))
    )
    for (kind, group), marker in zip(kinds.items(), "os^Dv<>P", strict=False):
        points = [intensities[id(own)] for own in group], [own.value for own in group]
        axes.scatter(*points, marker=marker, alpha=0.8, zorder=3, label=label(str(kind)))
    axes.set_xscale("log")
    drawing.tick_in(axes.xaxis, "")
    lowest = min(peak / 8, *(own.value / 1.5 for own in kernels))
    axes.set_ylim(lowest, 1.5 * max(peak, *(own.value for own in kernels)))
    drawing.log_y(axes, "FLOP/s")
    caption = (
        "Each point is one of our kernels, counting only the blocks present. The roofs are the "
        "measured peak and triad. A kernel whose data stays in a cache can pass the memory's roof."
    )
    yield finished(axes, f"roofline-{device}", f"Roofline of {device}", caption)


def break_even(points: Sequence[tuple[float, float]]) -> float | None:
    """The sparsity at which the time, taken as straight between points, meets the dense time."""
    for (left, before), (right, after) in pairwise(sorted(points)):
        if before < 1 <= after:
            return left + (right - left) * (1 / before - 1) / (1 / before - 1 / after)
    return None


def _speed_up(device: str, results: Sequence[Result]) -> Iterator[Plot]:
    known = [own for own in results if _positive(own, "over_dense") and _positive(own, "density")]
    series = {
        str(name): sorted(
            (1 - numbers_in(r, "density")[0], numbers_in(r, "over_dense")[0]) for r in group
        )
        for name, group in grouped(known, lambda own: str(own.facts.get("series"))).items()
        if len(group) > 1
    }
    if not series:
        return
    axes = new_axes("Sparsity", "Speed-up over dense PyTorch")
    axes.axhline(1, color=GREY, linestyle="--", linewidth=1)
    for name, points in list(series.items())[:MOST_SERIES]:
        even = break_even(points)
        ending = "always ahead" if min(gain for _, gain in points) >= 1 else "never ahead"
        text = f"{label(name)}: {ending if even is None else f'even at {even:.0%}'}"
        (line,) = axes.plot(*zip(*points, strict=True), marker="o", label=text)
        if even is not None:
            axes.plot(
                [even], [1], "D", color=line.get_color(), markerfacecolor="white", markersize=8
            )
    axes.set_xlim(-0.03, 1)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(bottom=min(0.8, 0.8 * min(gain for own in series.values() for _, gain in own)))
    drawing.log_y(axes, "")
    axes.yaxis.set_major_formatter(FuncFormatter(lambda gain, _: f"{gain:g}x"))
    caption = "The sparse linear layer pays above the dashed line. Diamonds mark where that starts."
    caption += _some_of(len(series))
    yield finished(axes, f"speed-up-{device}", f"Speed-up against sparsity on {device}", caption)


def _some_of(count: int) -> str:
    return f" The first {MOST_SERIES} of {count} series are drawn." if count > MOST_SERIES else ""


def _curves(
    results: Sequence[Result], prefix: str, x_label: str, y_label: str, binary: bool
) -> Any:
    """Axes with a line for each sweep of size whose name starts so, and a remark. Or None."""
    chosen = [own for own in results if own.name.startswith(prefix) and own.size and own.value > 0]
    chosen = [own for own in chosen if own.unit == chosen[0].unit]
    curves = [own for own in grouped(chosen, lambda own: own.key[:3]).values() if len(own) > 1]
    if not curves:
        return None
    axes, curves = new_axes(x_label, y_label), sorted(curves, key=len, reverse=True)
    has_devices = len({own.device for own in chosen}) > 1
    for curve in curves[:MOST_SERIES]:
        like, step = curve[0], math.ceil(len(curve) / _MOST_POINTS)
        name = like.name.removeprefix(prefix).strip("/").replace("_", " ")
        words = name, like.variant, like.device * has_devices
        points = sorted((own.size, own.value) for own in curve)[::step]
        axes.plot(
            *zip(*points, strict=True), marker="o", label=label(", ".join(filter(None, words)))
        )
    drawing.sizes_on_x(axes, [own.size or 1 for own in chosen], chosen[0].size_unit)
    if chosen[0].unit == "s":
        drawing.log_y(axes, "s")
    else:
        axes.set_ylim(bottom=0)
        drawing.tick_in(axes.yaxis, chosen[0].unit, binary=binary)
    return axes, _some_of(len(curves))


def _mark_caches(axes: Any, machine: dict[str, Any]) -> None:
    cpu = machine.get("cpu")
    sizes = cpu.get("cache_bytes") if isinstance(cpu, dict) else None
    for level, size in sizes.items() if isinstance(sizes, dict) else ():
        if type(size) is int and axes.get_xlim()[0] < size < axes.get_xlim()[1]:
            axes.axvline(size, color=GREY, linestyle=":", linewidth=1)
            axes.text(
                size,
                1,
                label(level),
                transform=axes.get_xaxis_transform(),
                ha="center",
                va="bottom",
            )


def _over_time(results: Sequence[Result]) -> Iterator[Plot]:
    loads = [r for r in results if r.work and len(numbers_in(r, "at")) == len(r.samples)]
    if loads:
        axes = new_axes("Seconds", "")
        for own in loads[:MOST_SERIES]:
            rates = [(own.work or 0) / seconds for seconds in own.samples]
            axes.plot(numbers_in(own, "at"), rates, label=label(f"{own.device}, {own.name}"))
        axes.set(xlim=(0, None), ylim=(0, 1.1 * axes.get_ylim()[1]))
        drawing.tick_in(axes.yaxis, "FLOP/s")
        caption = "Dense products without a break. A line that sags is a device that throttles."
        yield finished(axes, "sustained", "Under sustained load", caption + _some_of(len(loads)))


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
        (f"gemm-{own}", f"gemm/sweep of {own},", f"Dense product as {own} varies", own, "",
         "An m x k matrix times a k x n one, beside the peers installed.")
        for own in "mnk"
    ),
)  # fmt: skip


def draw(run: MachineResults, *, binary: bool) -> list[Plot]:
    plots: list[Plot] = []
    devices = {str(name): own for name, own in grouped(run.results, lambda r: r.device).items()}
    with drawing.styled():
        # A machine's GPUs are alike, so the first stands for all.
        for device in (
            "cpu",
            min((own for own in devices if re.fullmatch(r"cuda:\d+", own)), default=""),
        ):
            plots += _speed_up(device, devices.get(device, ()))
            plots += _roofline(device, devices.get(device, ()), binary)
        for name, prefix, title, x_label, y_label, caption in _SWEEPS:
            if drawn := _curves(run.results, prefix, x_label, y_label, binary):
                if name == "staircase":
                    _mark_caches(drawn[0], run.machine)
                plots.append(finished(drawn[0], name, title, caption + drawn[1]))
        plots += _over_time(run.results)
    return plots
