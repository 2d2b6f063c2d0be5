"""Choosing and running the comparisons that the paths given to `blockwright compare` call for."""

from collections.abc import Callable, Sequence
from pathlib import Path

from blockwright.bench import result_files
from blockwright.bench.comparing import acceptance, changes, outliers
from blockwright.bench.comparing.settings import label_variants
from blockwright.bench.comparing.verdicts import Verdict
from blockwright.bench.results import MachineResults


def _compare_with_base(
    base: MachineResults,
    new: MachineResults,
    threshold: float,
    normalise: bool,
    fail_on_missing: bool,
) -> changes.BaselineComparison:
    comparison = changes.compare(
        base, new, threshold, normalise=normalise, fail_on_missing=fail_on_missing
    )
    if not (comparison.changes or new.faults):
        first = [side.results[0].title if side.results else "no result" for side in (base, new)]
        raise ValueError(
            f"{base.source} and {new.source} have no result in common: "
            f"one starts with {first[0]!r}, and the other with {first[1]!r}"
        )
    return comparison


def compare_paths(
    words: Sequence[Path],
    limits: Path | None,
    warn: Callable[[str], object],
    *,
    threshold: float,
    normalise: bool,
    fail_on_missing: bool,
    binary: bool,
) -> list[Verdict]:
    """The limits apply to each path after the first, or to the only one."""
    paths = [result_files.split_name(word)[1] for word in words]
    requirements = acceptance.read_requirements(limits) if limits else []
    if len(paths) == 1 and not (requirements or paths[0].is_dir()):
        result_files.read(paths[0])
        raise ValueError("give a second file to compare with, a folder of machines, or --require")
    sides = label_variants(result_files.read_variants(words)) if len(words) > 1 else []
    if len(sides) == 1:
        raise ValueError(f"every path is named {sides[0].source}; give another variant")
    verdicts: list[Verdict] = [
        _compare_with_base(sides[0], new, threshold, normalise, fail_on_missing)
        for new in sides[1:]
    ]
    machines = []
    if requirements or not sides:
        machines = label_variants(
            [m for path in paths[1:] or paths for m in result_files.read_machines(path)]
        )
    if requirements:
        verdicts.append(acceptance.check_requirements(machines, requirements, binary=binary))
    elif machines:
        verdicts.append(
            outliers.compare_fleet(machines, threshold, fail_on_missing=fail_on_missing)
        )
    for side in sides or machines:
        for note in side.notes if side.tool != "blockwright" else ():
            warn(note)
        for note in result_files.describe_mixed_hosts(side):
            warn(note)
    return verdicts
