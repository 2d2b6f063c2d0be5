"""How every benchmark's findings are printed and saved."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from blockwright.cli.output import print_json, print_wide
from blockwright.core.files import check_writable

if TYPE_CHECKING:
    from blockwright.bench.results import Finding, MachineResults

OutputFiles = Annotated[
    list[Path] | None,
    Option("--output", "-o", help="Also write a .json, .csv or .md file. Repeat it for more."),
]
Rounds = Annotated[int, Option(min=1, help="Time each contender in at least this many turns.")]


class BenchmarkOutput:
    """Made before the benchmark runs, to refuse a bad path and to record the load without it."""

    def __init__(self, files: Sequence[Path] | None, as_json: bool) -> None:
        from blockwright.bench import result_files
        from blockwright.bench.machine import topology

        self._files, self._as_json, self._load = files or (), as_json, topology.load_averages()
        for path in self._files:
            check_writable(path, *result_files.SUFFIXES)

    def save(self, machine_results: "MachineResults", *, binary: bool = False) -> None:
        from blockwright.bench import result_files, result_json

        if self._as_json:
            print_json(result_json.as_data(machine_results))
        for path in self._files:
            result_files.write(machine_results, path, binary=binary)

    def deliver(self, findings: "Iterable[Finding]", tables: Iterable[object]) -> None:
        """Print and save the findings of a benchmark that ran in this process."""
        from blockwright.bench.machine import survey
        from blockwright.bench.suite.runner import start_results

        if not self._as_json:
            print_wide(tables)
        if self._as_json or self._files:
            self.save(start_results(survey.describe() | {"load": self._load}).add(findings))
