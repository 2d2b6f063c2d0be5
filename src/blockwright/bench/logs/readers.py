"""Recognising a file of results by its content, and reading it.

To read another tool's logs, add a module to this package and a line to `_READERS`. It defines:

- `TOOL`, the tool's name.
- `MARK`, a pattern that is found in every log of that tool.
- `read(log, machine_results)`, which yields findings and may set the host.

A reader of JSON also has a `JSON_KEY`. Its `read` gets each object with that key, and not the log.
"""

from importlib import import_module
from pathlib import Path

from blockwright.bench import result_json
from blockwright.bench.logs.log_text import Log, UnknownLogError
from blockwright.bench.results import Finding, MachineResults
from blockwright.core.errors import FormatError

# Each module, and how the error for an unknown file describes what it reads.
_READERS = {
    "nccl": "nccl-tests, rccl-tests",
    "rocshmem": "rocSHMEM",
    "stream": "STREAM, BabelStream",
    "nvbandwidth": "nvbandwidth",
    "fio": "fio (--output-format=json)",
    "gbench": "Google Benchmark (--benchmark_format=json)",
}
_MODULES = [import_module(f"{__package__}.{name}") for name in _READERS]
_JSON_READERS = [module for module in _MODULES if hasattr(module, "JSON_KEY")]
_TEXT_READERS = [module for module in _MODULES if module not in _JSON_READERS]


def _read_json(log: Log, machine_results: MachineResults) -> list[Finding]:
    findings: list[Finding] = []
    for line, data in log.find_json_objects():
        if data.get("format") == result_json.FORMAT:
            stored = result_json.parse_machine_results(data, log.name)
            machine_results.host, machine_results.tool = stored.host, stored.tool
            machine_results.started, machine_results.machine = stored.started, stored.machine
            findings += stored.findings
        for reader in (reader for reader in _JSON_READERS if reader.JSON_KEY in data):
            try:
                findings += reader.read(data, machine_results)
            except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise log.error(line, f"this {reader.TOOL} report is damaged: {cause}") from None
            machine_results.tool = reader.TOOL
    return findings


def _unknown_log_error(log: Log) -> UnknownLogError:
    number, line = next(((number, line) for number, line in log.lines() if line), (1, ""))
    *known, last = "Blockwright", *_READERS.values()
    cause = (
        f"{line[:60]!r} starts no log of {', '.join(known)} or {last}" if line else "it is empty"
    )
    return UnknownLogError(f"{log.name}, line {number}: {cause}")


def read(path: Path) -> MachineResults:
    log, machine_results = Log.read(path), MachineResults(tool="", source=str(path))
    is_ours = f'"{result_json.FORMAT}"' in log.text
    has_json = is_ours or any(reader.MARK.search(log.text) for reader in _JSON_READERS)
    findings = _read_json(log, machine_results) if has_json else []
    if not machine_results.tool:
        readers = [reader for reader in _TEXT_READERS if reader.MARK.search(log.text)]
        if not readers:
            raise _unknown_log_error(log)
        machine_results.tool = ", ".join(reader.TOOL for reader in readers)
        findings = [finding for reader in readers for finding in reader.read(log, machine_results)]
    try:
        machine_results.add(findings)
    except ValueError as error:
        raise FormatError(f"{path}: {error}") from None
    if not (machine_results.results or machine_results.problems):
        raise log.error(
            log.last_line, f"this output of {machine_results.tool} ends without a result"
        )
    return machine_results
