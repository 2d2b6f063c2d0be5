"""Recognising a file of results by its content, and reading it."""

import json
import re
from pathlib import Path
from typing import Any

from blockwright.bench import result_json
from blockwright.bench.logs import fio, gbench, nccl, nvbandwidth, rocshmem, stream
from blockwright.bench.logs.cleaning import Log, UnknownLogError
from blockwright.bench.results import Finding, MachineResults
from blockwright.core.errors import FormatError

_TEXT_READERS = nccl, rocshmem, stream, nvbandwidth
_JSON_START = re.compile(r'^[ \t]{0,99}\{\s{0,99}"(?=[^"\n]{0,99}"\s{0,9}:)', re.MULTILINE)
_JSON_MARK = re.compile(rf'"(?:{result_json.FORMAT}|fio version|jobname|benchmarks|context)"')
_KNOWN = (
    "Blockwright, nccl-tests, rccl-tests, rocSHMEM, STREAM, BabelStream, nvbandwidth, "
    "fio (--output-format=json) or Google Benchmark (--benchmark_format=json)"
)


def documents(log: Log) -> list[tuple[int, dict[str, Any]]]:
    """The JSON objects among other lines, each with the line that it starts on."""
    found, end, line, counted = [], 0, 1, 0
    while start := _JSON_START.search(log.text, end):
        at = log.text.index("{", start.start())
        line, counted = line + log.text.count("\n", counted, at), at
        try:
            data, end = json.JSONDecoder().raw_decode(log.text, at)
        except json.JSONDecodeError as error:
            raise log.error(
                error.lineno, f"the JSON is cut short or damaged: {error.msg}"
            ) from None
        except (RecursionError, ValueError):
            raise log.error(line, "the JSON is too deep, or has too long a number") from None
        found.append((line, data))
    return found


def _from_json(log: Log, run: MachineResults) -> list[Finding]:
    findings: list[Finding] = []
    for line, data in documents(log):
        if data.get("format") == result_json.FORMAT:
            own = result_json.from_data(data, log.name)
            run.host, run.tool, run.started = own.host, own.tool, own.started
            run.machine = own.machine
            findings += own.findings
        for reader in (fio, gbench):
            if reader.recognises(data):
                try:
                    findings += reader.read(data, run)
                except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
                    cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                    raise log.error(
                        line, f"this {reader.TOOL} report is damaged: {cause}"
                    ) from None
                run.tool = reader.TOOL
    return findings


def read(path: Path) -> MachineResults:
    log, run = Log.read(path), MachineResults(tool="", source=str(path))
    findings = _from_json(log, run) if _JSON_MARK.search(log.text) else []
    if not run.tool:
        readers = [own for own in _TEXT_READERS if own.MARK.search(log.text)]
        if not readers:
            first = next(((n, own) for n, own in log.lines() if own), None)
            cause = f"{first[1][:60]!r} starts no log of {_KNOWN}" if first else "it is empty"
            raise UnknownLogError(f"{path}, line {first[0] if first else 1}: {cause}")
        run.tool = ", ".join(own.TOOL for own in readers)
        findings = [found for own in readers for found in own.read(log, run)]
    try:
        run.add(findings)
    except ValueError as error:
        raise FormatError(f"{path}: {error}") from None
    if not (run.results or run.problems):
        raise log.error(log.last_line, f"this output of {run.tool} ends without a result")
    return run
