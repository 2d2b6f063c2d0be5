"""The report: what goes on its page, and writing it."""

import base64
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jinja2

from blockwright.bench.comparing.changes import BaselineComparison, Change, compare
from blockwright.bench.comparing.settings import label_variants
from blockwright.bench.machine import environment
from blockwright.bench.report import plots, published, result_tables, variant_plots
from blockwright.bench.report.drawing import Plot
from blockwright.bench.report.tables import ReportTable, printable
from blockwright.bench.results import MachineResults, Result, group_by, join_labels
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


class _HeatMapCell(NamedTuple):
    size: str
    change: str
    verdict: str
    strength: float
    detail: str


class _HostSection(NamedTuple):
    """What the page shows of one host."""

    host: str
    latest: MachineResults
    sources: list[str]
    headlines: list[tuple[str, str, str]]
    plots: list[Plot]
    machine: Sequence[Sequence[str]]
    tables: list[ReportTable]
    published: ReportTable


def _name_file(file: MachineResults) -> str:
    return Path(file.source).name + (f" of {', '.join(file.hosts)}" if file.host else "")


def _make_cell(change: Change) -> _HeatMapCell:
    strength = min(abs(math.log1p(max(change.slowdown, -0.99))) / _DARKEST, 1)
    interval = " ({:+.0%} to {:+.0%})".format(*change.interval) if change.interval else ""
    detail = f"{change.verdict}: {change.slowdown:+.1%}{interval}"
    size, percent = change.base.size_text, f"{change.slowdown:+.0%}"
    return _HeatMapCell(size, percent, change.verdict, strength, detail)


def _heat_maps(
    comparisons: Sequence[BaselineComparison],
) -> Iterator[tuple[str, dict[str, dict[str, list[_HeatMapCell]]]]]:
    """For each: its title, and its families with their rows and cells."""
    for comparison in comparisons:
        families: dict[str, dict[str, list[_HeatMapCell]]] = {}
        for change in comparison.changes[:_MOST_ROWS]:
            family, _, rest = change.base.name.partition("/")
            row = join_labels(rest, change.base.variant, change.base.device.replace("cpu", ""))
            families.setdefault(family, {}).setdefault(row, []).append(_make_cell(change))
        if families:
            yield f"{_name_file(comparison.new)} against {_name_file(comparison.base)}", families


def _headlines(results: Sequence[Result], binary: bool) -> Iterator[tuple[str, str, str]]:
    for prefix, title, best in _HEADLINES:
        matching = [result for result in results if result.name.startswith(prefix)]
        for group in group_by(matching, lambda result: result.device == "cpu").values():
            largest = max(result.size or 0 for result in group)
            of_largest = [result for result in group if (result.size or 0) == largest]
            headline = best(group if prefix == "compute/" else of_largest, key=lambda r: r.value)
            figure = format_quantity(headline.value, headline.unit, binary=binary)
            yield title, figure, headline.conditions


def _merge_latest(files: Sequence[MachineResults]) -> MachineResults:
    """One host's files as one. Of results with the same key, the last stands."""
    described = next((file for file in reversed(files) if file.machine), files[-1])
    results = {result.key: result for file in files for result in file.results}
    latest = MachineResults(described.host, started=described.started, machine=described.machine)
    remarks = [f for file in files for f in file.findings if not isinstance(f, Result)]
    return latest.add([*results.values(), *remarks])


def _make_section(
    host: str, files: Sequence[MachineResults], binary: bool, has_plots: bool
) -> _HostSection:
    latest = _merge_latest(files)
    return _HostSection(
        host,
        latest,
        sources=[f"{Path(file.source).name} ({file.tool})" for file in files],
        headlines=list(_headlines(latest.results, binary)),
        plots=plots.draw(latest, binary=binary) if has_plots else [],
        machine=environment.stored_machine_as_rows(latest.machine),
        tables=result_tables.tabulate_results(latest.results, binary=binary),
        published=published.compare_with(latest, binary=binary),
    )


def _save_plots(sections: Sequence[_HostSection], folder: Path) -> None:
    """A plot that several hosts have is also named for its host's place on the page, and name."""
    folder.mkdir(parents=True, exist_ok=True)
    counts = Counter(plot.name for section in sections for plot in section.plots)
    for number, section in enumerate(sections, 1):
        host = "-".join([str(number), *re.findall(r"\w+", section.host[:60], re.ASCII)])
        for plot in section.plots:
            name = plot.name.replace(":", "") + (f"-{host}" if counts[plot.name] > 1 else "")
            write_bytes(folder / f"{name}.svg", plot.svg)


def render_page(template: str, **values: object) -> bytes:
    """The template may use `frame.html.in` and `table.html.in`."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    # Plots are images, so that no text in one can be markup.
    templates.globals |= {"encode": lambda svg: base64.b64encode(svg).decode()}
    templates.globals |= {"most_rows": _MOST_ROWS}
    return templates.from_string(template).render(values).encode()


def write(
    files: Sequence[MachineResults],
    path: Path,
    plot_folder: Path | None,
    *,
    binary: bool,
    comparisons: Sequence[BaselineComparison] = (),
    outcome: str = "",
) -> None:
    """By default, each later file is compared with the first."""
    files = label_variants(files)
    comparisons = comparisons or [compare(files[0], new) for new in files[1:]]
    sweeps, undrawn = variant_plots.draw(comparisons, binary=binary)
    by_host = group_by(files, lambda file: ", ".join(file.hosts))
    # A host's plots have its last figures, which would mix the variants of a comparison.
    sections = [_make_section(host, group, binary, not outcome) for host, group in by_host.items()]
    page = render_page(
        (resources.files(__package__) / "page.html.in").read_text("utf-8"),
        sections=sections,
        hosts=[section.host for section in sections],
        heat_maps=list(_heat_maps(comparisons)),
        sweeps=sweeps,
        undrawn=undrawn,
        outcome=outcome,
        credit=published.CREDIT,
    )
    write_bytes(path, page)
    if plot_folder is not None:
        _save_plots(sections, plot_folder)
        for plot in sweeps:
            write_bytes(plot_folder / f"{plot.name}.svg", plot.svg)
