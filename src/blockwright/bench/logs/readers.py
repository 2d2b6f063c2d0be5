"""Recognising a file of results by its content, and reading it.

To read another tool's logs, add a module to this package and a line to `_READERS`. It defines:

- `TOOL`, the tool's name.
- `MARK`, a pattern that is found in every log of that tool.
- `read(log, machine_results)`, which yields findings and may add a host.
- `find_faults(log)`, which yields a problem if the log's text tells of one.

A reader of JSON also has a `JSON_KEY`. Its `read` gets each object with that key, and not the log.
If the tool prints reports as it goes, `is_interim(data, following)` picks out those to pass over.
"""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType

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
    "transferbench": "TransferBench",
    "multichase": "multichase (-v, or its table by node)",
    "osu": "the OSU micro-benchmarks",
    "cublaslt": "cublaslt_gemm",
    "hipblaslt": "hipblaslt-bench",
    "flash_attention": "FlashAttention's benchmark",
    "trtllm": "trtllm-bench",
    "vllm": "vLLM's benchmarks",
    "llama_bench": "llama-bench (Markdown)",
    "fio_text": "fio",
    "fio": "fio's JSON",
    "gbench": "Google Benchmark (--benchmark_format=json)",
}
_MODULES = [import_module(f"{__package__}.{name}") for name in _READERS]
_JSON_READERS = [module for module in _MODULES if hasattr(module, "JSON_KEY")]
_TEXT_READERS = [module for module in _MODULES if module not in _JSON_READERS]
_TABLE_READERS = [
    import_module(f"{__package__}.{name}") for name in ("llama_bench", "transferbench", "hipblaslt")
]


def is_table_log(path: Path) -> bool:
    """Whether it is from one of the tools that print Markdown or CSV."""
    text = Log.read(path).text
    return any(reader.MARK.search(text) for reader in _TABLE_READERS)


def _read_json(log: Log, machine_results: MachineResults) -> Iterator[Finding]:
    objects = log.find_json_objects()
    for _, data in objects:
        if data.get("format") == result_json.FORMAT:
            stored = result_json.parse_machine_results(data, log.name)
            machine_results.add_host(stored.host)
            machine_results.tool = stored.tool
            machine_results.started, machine_results.machine = stored.started, stored.machine
            yield from stored.findings
    for reader in _JSON_READERS:
        reports = [(line, data) for line, data in objects if reader.JSON_KEY in data]
        is_interim = getattr(reader, "is_interim", None)
        for index, (line, data) in enumerate(reports, 1):
            try:
                if is_interim and index < len(reports) and is_interim(data, reports[index][1]):
                    yield f"{log.name} holds interim reports. Only the last of a run was read."
                else:
                    yield from reader.read(data, machine_results)
            except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise log.error(line, f"this {reader.TOOL} report is damaged: {cause}") from None
        if reports:
            machine_results.tool = reader.TOOL
            yield from reader.find_faults(log)


def _read_text(log: Log, reader: ModuleType, machine_results: MachineResults) -> Iterator[Finding]:
    """A run that failed leaves a broken log. That is a failed check, and not bad input."""
    faults = list(reader.find_faults(log))
    yield from faults
    try:
        yield from reader.read(log, machine_results)
    except FormatError as error:
        if not faults:
            raise
        yield f"{error}. Nothing from there on was read."


def _unknown_log_error(log: Log) -> UnknownLogError:
    number, line = next(((number, line) for number, line in log.lines() if line), (1, ""))
    *known, last = "Blockwright", *_READERS.values()
    cause = (
        f"{line[:60]!r} starts no log of {', '.join(known)} or {last}" if line else "it is empty"
    )
    return UnknownLogError(f"{log.name}, line {number}: {cause}")


def read(path: Path) -> MachineResults:
    log, machine_results = Log.read(path), MachineResults(tool="", source=str(path))
    for host in log.hosts:
        machine_results.add_host(host)
    is_ours = f'"{result_json.FORMAT}"' in log.text
    has_json = is_ours or any(reader.MARK.search(log.text) for reader in _JSON_READERS)
    findings = list(_read_json(log, machine_results)) if has_json else []
    if not machine_results.tool:
        readers = [reader for reader in _TEXT_READERS if reader.MARK.search(log.text)]
        if not readers:
            raise _unknown_log_error(log)
        machine_results.tool = ", ".join(reader.TOOL for reader in readers)
        findings = [f for reader in readers for f in _read_text(log, reader, machine_results)]
    try:
        machine_results.add(findings)
    except ValueError as error:
        raise FormatError(f"{path}: {error}") from None
    if not (machine_results.results or machine_results.problems):
        raise log.error(
            log.last_line, f"this output of {machine_results.tool} ends without a result"
        )
    return machine_results
