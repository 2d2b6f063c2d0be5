"""The findings of a long run's finished jobs, from which the same command goes on."""

import hashlib
import json
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from blockwright import __version__
from blockwright.bench import result_json
from blockwright.bench.job import BenchmarkJob
from blockwright.bench.results import Finding, MachineResults
from blockwright.core.errors import FormatError
from blockwright.core.files import write_bytes


class Journal:
    """A job is known by its place and settings, the host and the release. With no path, none is."""

    def __init__(self, path: Path | None) -> None:
        self.path, self._stored = path, dict[str, Any]()
        with suppress(FileNotFoundError):
            try:
                self._stored = dict(json.loads(path.read_bytes())) if path else {}
            except (ValueError, TypeError):
                raise FormatError(f"{path} is damaged; delete it to start again") from None

    @staticmethod
    def _identify(number: int, job: BenchmarkJob) -> str:
        facts = [number, asdict(job), socket.gethostname(), __version__]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def recall(self, number: int, job: BenchmarkJob) -> MachineResults | None:
        data = self._stored.get(self._identify(number, job))
        is_known = isinstance(data, dict)
        return result_json.parse_machine_results(data, str(self.path)) if is_known else None  # type: ignore[arg-type]

    def record(
        self, number: int, job: BenchmarkJob, findings: Sequence[Finding], started: str
    ) -> None:
        if self.path:
            found = MachineResults(started=started).add(findings)
            self._stored[self._identify(number, job)] = result_json.as_data(found)
            write_bytes(self.path, json.dumps(self._stored).encode())

    def remove(self) -> None:
        if self.path:
            self.path.unlink(missing_ok=True)
