"""The report: what goes on its page, and writing it."""

import base64
import math
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jinja2

from blockwright.bench.comparing.changes import Change, compare
from blockwright.bench.comparing.matching import grouped
from blockwright.bench.machine import environment
from blockwright.bench.report import plots, published, result_tables
from blockwright.bench.report.tables import printable
from blockwright.bench.results import MachineResults, Result
from blockwright.core.files import write_bytes
from blockwright.core.units import format_quantity

_MOST_ROWS = 2000
_DARKEST = math.log(2)
_HEADLINES = (
    ("compute/", "Peak arithmetic", max),
    ("memory/triad", "Triad, largest arrays", max),
    ("latency/chase", "Load from memory", min),
    ("collectives/all_reduce", "All-reduce, largest message", max),
)


class _Tile(NamedTuple):
    size: str
    change: str
    verdict: str
    strength: float
    detail: str


def _tile(own: Change) -> _Tile:
    strength = min(abs(math.log1p(max(own.slowdown, -0.99))) / _DARKEST, 1)
    interval = " ({:+.0%} to {:+.0%})".format(*own.interval) if own.interval else ""
    detail = f"{own.verdict}: {own.slowdown:+.1%}{interval}"
    return _Tile(own.base.size_text, f"{own.slowdown:+.0%}", own.verdict, strength, detail)


def _heat_maps(
    runs: Sequence[MachineResults],
) -> Iterator[tuple[str, dict[str, dict[str, list[_Tile]]]]]:
    """For each later run, its families, their rows and their tiles."""
    for new in runs[1:]:
        families: dict[str, dict[str, list[_Tile]]] = {}
        for own in compare(runs[0], new).changes[:_MOST_ROWS]:
            family, _, rest = own.base.name.partition("/")
            row = ", ".join(
                filter(None, (rest, own.base.variant, own.base.device.replace("cpu", "")))
            )
            families.setdefault(family, {}).setdefault(row, []).append(_tile(own))
        if families:
            yield f"{Path(new.source).name} against {Path(runs[0].source).name}", families


def _headlines(results: Sequence[Result], binary: bool) -> Iterator[tuple[str, str, str]]:
    for prefix, title, best in _HEADLINES:
        found = [own for own in results if own.name.startswith(prefix)]
        for group in grouped(found, lambda own: own.device == "cpu").values():
            largest = max(own.size or 0 for own in group)
            own = best((r for r in group if (r.size or 0) == largest), key=lambda r: r.value)
            detail = ", ".join(filter(None, (own.device, own.variant, own.size_text)))
            yield title, format_quantity(own.value, own.unit, binary=binary), detail


def _latest(runs: Sequence[MachineResults]) -> MachineResults:
    """All the runs as one. Of results with the same key, the last stands."""
    described = next((own for own in reversed(runs) if own.machine), runs[-1])
    results = {own.key: own for run in runs for own in run.results}
    latest = MachineResults(described.host, started=described.started, machine=described.machine)
    remarks = [own for run in runs for own in run.findings if not isinstance(own, Result)]
    return latest.add([*results.values(), *remarks])


def write(
    runs: Sequence[MachineResults], path: Path, plot_folder: Path | None, *, binary: bool
) -> None:
    run = _latest(runs)
    drawn = plots.draw(run, binary=binary)
    templates = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda own: printable(own) if type(own) is str else own,
    )
    page = templates.from_string((resources.files(__package__) / "page.html.in").read_text("utf-8"))
    text = page.render(
        run=run,
        sources=[f"{Path(own.source).name} ({own.tool})" for own in runs],
        machine=environment.summary(run.machine),
        headlines=list(_headlines(run.results, binary)),
        troubles=run.faults,
        skipped=[own for own in run.problems if own.kind == "skipped"],
        # As images, so that no text in a plot can be markup.
        plots=[(own, base64.b64encode(own.svg).decode()) for own in drawn],
        heat_maps=list(_heat_maps(runs)),
        sheets=result_tables.sheets(run.results, binary=binary),
        most_rows=_MOST_ROWS,
        published=published.sheet(binary=binary),
        credit=published.CREDIT,
    )
    write_bytes(path, text.encode())
    if plot_folder is not None:
        plot_folder.mkdir(parents=True, exist_ok=True)
        for own in drawn:
            write_bytes(plot_folder / f"{own.name.replace(':', '')}.svg", own.svg)
