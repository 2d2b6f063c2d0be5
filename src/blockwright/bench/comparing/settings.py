"""Telling apart the results of one run that differ only in the settings of their tool."""

from collections.abc import Sequence
from dataclasses import replace

from blockwright.bench.results import MachineResults, Result, group_by, join_labels


def find_differences(results: Sequence[Result]) -> set[str]:
    """The names of the settings that these results do not all share."""
    names = {name for result in results for name in result.settings}
    return {name for name in names if len({result.settings.get(name) for result in results}) > 1}


def format_settings(result: Result, names: set[str]) -> str:
    return " ".join(
        f"{name}={result.settings[name]}" for name in sorted(names & {*result.settings})
    )


def label_variants(runs: Sequence[MachineResults]) -> list[MachineResults]:
    """Add to each variant the settings that are needed to tell two results of some run apart.

    Every run and every size gets the same labels, so that results still find their partners.
    """
    needed: dict[tuple[object, ...], set[str]] = {}
    for run in runs:
        for key, group in group_by(run.results, lambda result: result.key).items():
            if len(group) > 1:
                needed.setdefault(key[:3], set()).update(find_differences(group))

    def label(result: Result) -> Result:
        if not (names := needed.get(result.key[:3])):
            return result
        return replace(result, variant=join_labels(result.variant, format_settings(result, names)))

    return [replace(run, results=[*map(label, run.results)]) for run in runs]
