"""What `blockwright compare` makes of the paths that it is given."""

from collections.abc import Callable, Sequence
from pathlib import Path

from blockwright.bench import result_files
from blockwright.bench.comparing import acceptance, changes, outliers
from blockwright.bench.comparing.verdicts import Verdict
from blockwright.bench.results import MachineResults


def _compared(
    base: MachineResults, new: MachineResults, threshold: float, normalise: bool
) -> changes.Comparison:
    found = changes.compare(base, new, threshold, normalise=normalise)
    if not (found.changes or new.faults):
        first = [next((own.title for own in run.results), "no result") for run in (base, new)]
        raise ValueError(
            f"{base.source} and {new.source} have no result in common: "
            f"one starts with {first[0]!r}, and the other with {first[1]!r}"
        )
    return found


def judge(
    paths: Sequence[Path],
    limits: Path | None,
    warn: Callable[[str], object],
    *,
    threshold: float,
    normalise: bool,
    binary: bool,
) -> list[Verdict]:
    """The limits apply to each path after the first, or to the only one."""
    rules = acceptance.read_rules(limits) if limits else []
    if len(paths) == 1 and not (rules or paths[0].is_dir()):
        result_files.read(paths[0])
        raise ValueError("give a second file to compare with, a folder of machines, or --require")
    verdicts: list[Verdict] = []
    runs = [result_files.read(path) for path in paths] if len(paths) > 1 else []
    verdicts += [_compared(runs[0], new, threshold, normalise) for new in runs[1:]]
    machines = []
    if rules or not runs:
        machines = [own for path in paths[1:] or paths for own in result_files.read_machines(path)]
    if rules:
        verdicts.append(acceptance.judge(machines, rules, binary=binary))
    elif machines:
        verdicts.append(outliers.survey(machines, threshold))
    for run in runs or machines:
        for note in run.notes if run.tool != "blockwright" else ():
            warn(note)
    return verdicts
