"""How every benchmark's findings are printed and saved."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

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
    """Made before the benchmark runs, to refuse a bad path and to record the load without it.

    It also sees the machine search to its end, so that the winners are timed, undisturbed.
    """

    def __init__(self, files: Sequence[Path] | None, as_json: bool) -> None:
        from blockwright.bench import result_files
        from blockwright.bench.machine import topology
        from blockwright.tuning import background

        self._files, self._as_json, self._load = files or (), as_json, topology.load_averages()
        for path in self._files:
            check_writable(path, *result_files.SUFFIXES)
        background.finish()

    def save(self, machine_results: "MachineResults", *, binary: bool = False) -> None:
        from blockwright.bench import result_json

        if self._as_json:
            print_json(result_json.as_data(machine_results))
        self._write(machine_results, binary=binary)

    def _write(self, machine_results: "MachineResults", *, binary: bool = False) -> None:
        from blockwright.bench import result_files

        for path in self._files:
            result_files.write(machine_results, path, binary=binary)

    @cached_property
    def _machine(self) -> dict[str, Any]:
        from blockwright.bench.machine import survey

        return survey.describe() | {"load": self._load}

    def collect(self, findings: "Iterable[Finding]") -> "MachineResults":
        from blockwright.bench.suite.runner import start_results

        return start_results(self._machine).add(findings)

    def show(self, parts: Iterable[object]) -> None:
        if not self._as_json:
            print_wide(parts)

    def save_so_far(self, findings: "Iterable[Finding]") -> None:
        """Write the files now, in case the benchmark never ends."""
        if self._files:
            self._write(self.collect(findings))

    def deliver(self, findings: "Iterable[Finding]", tables: Iterable[object]) -> None:
        """Print and save the findings of a benchmark that ran in this process."""
        self.show(tables)
        if self._as_json or self._files:
            self.save(self.collect(findings))
