"""The figures of `bench model --case texts`, as results and as tables."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean

import torch
from rich.markup import escape

from blockwright.bench.models.texts import TextQuality, TextTiming
from blockwright.bench.report.tables import make_table
from blockwright.bench.results import Result, format_count
from blockwright.core.units import format_seconds
from blockwright.jit.target import cpu_model

Figures = Sequence[TextTiming | TextQuality]


def _group_by_variant(figures: Figures) -> dict[str, list[TextTiming]]:
    groups: dict[str, list[TextTiming]] = {}
    for figure in figures:
        if isinstance(figure, TextTiming):
            groups.setdefault(figure.variant, []).append(figure)
    return groups


def case_ratios(timings: Sequence[TextTiming]) -> dict[str, float]:
    """A model's corpora are one case, in which each has the same weight."""
    gains: dict[str, list[float]] = {}
    for model, _, workload, measurement in timings:
        case = f"{model}, {'corpus' if workload.is_corpus else workload.name}"
        gains.setdefault(case, []).append(measurement.gain or 0)
    return {case: geometric_mean(values) for case, values in gains.items()}


def as_results(figures: Figures) -> Iterator[Result]:
    for variant, timings in _group_by_variant(figures).items():
        for timing in timings:
            yield from timing.measurement.as_results(f"model/texts/{timing.measurement.name}")
        ratios = case_ratios(timings)
        for name, summarise in (("geometric mean", geometric_mean), ("lowest", min)):
            value, facts = summarise(ratios.values()), {"cases": ratios}
            yield Result(f"model/texts/{variant}/{name}", "", [value], better="higher", facts=facts)
    for figure in figures:
        if isinstance(figure, TextQuality):
            name = f"model/texts/{figure.model}/{figure.measure}/{figure.contender}"
            yield Result(name, "", [figure.value], better="higher")


def _describe_timings(variant: str, timings: Sequence[TextTiming]) -> Iterator[object]:
    others = sorted(timings[0].measurement.peers, reverse=True)
    headings = "", "", "tokens", "ours", *others, "fastest other", "other / ours"
    table = make_table(f"Real texts, {variant}", *headings)
    for model, _, workload, measurement in timings:
        table.add_row(
            escape(model),
            workload.name,
            f"{measurement.facts['tokens']:,}",
            *(format_seconds(measurement.figures[name]) for name in ("ours", *others)),
            measurement.facts["peer_setting"],
            f"{measurement.gain:.2f}x",
        )
    yield table
    ratios = case_ratios(timings)
    lowest = min(ratios, key=ratios.__getitem__)
    yield (
        f"Geometric mean of {format_count(len(ratios), 'case')}: "
        f"{geometric_mean(ratios.values()):.2f}x. Lowest: {ratios[lowest]:.2f}x ({lowest}).\n"
    )


def as_tables(figures: Figures) -> Iterator[object]:
    yield f"On {cpu_model()}, with {format_count(torch.get_num_threads(), 'thread')} each.\n"
    for variant, timings in _group_by_variant(figures).items():
        yield from _describe_timings(variant, timings)
    rows: dict[tuple[str, str], dict[str, float]] = {}
    for figure in figures:
        if isinstance(figure, TextQuality):
            rows.setdefault((figure.model, figure.measure), {})[figure.contender] = figure.value
    contenders = list(next(iter(rows.values())))
    table = make_table("Quality on the corpus", "", "", *contenders)
    for (model, measure), values in rows.items():
        table.add_row(escape(model), measure, *(f"{values[name]:.4f}" for name in contenders))
    yield table
