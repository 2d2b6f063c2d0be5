"""Logs of the OSU micro-benchmarks. A row's result is its first figure after the size."""

import re
from collections.abc import Iterator

from blockwright.bench.logs.log_text import Log, is_number
from blockwright.bench.results import Finding, MachineResults, Problem, Result, settings_as_facts

TOOL = "OSU micro-benchmarks"
MARK = re.compile(r"# OSU (\S{1,40}) ([^\n]{1,99}?) Test\b")

_HEADER = re.compile(r"#\s{1,9}(Size)?\s{0,99}[A-Za-z/ .(-]{0,40}?(\(us\)|MB/s)")
_NOTES = {
    "buffers": re.compile(r"# Send Buffer on \w{1,20} \((\w{1,9})\) .{0,40}\((\w{1,9})\)"),
    "pairs": re.compile(r"# \[ pairs: (\d{1,9}) \]"),
    "datatype": re.compile(r"# Datatype: (?!MPI_CHAR)(\w{1,99})"),
}


def find_faults(log: Log) -> Iterator[Problem]:
    wrong = r"DATA VALIDATION ERROR|^\d[\d. \t]{1,200}\bFail\b"
    return log.find_faults("osu", "cpu", wrong=wrong, failed="^This test requires ")


def _is_row(words: list[str]) -> bool:
    """With validation, a row ends in its verdict."""
    figures = [word for word in words if word not in ("Pass", "Fail")]
    return bool(figures) and all(map(is_number, figures[:2]))


def _check_has_rows(log: Log, awaited_since: int) -> None:
    if awaited_since:
        raise log.error(awaited_since, "this test has no rows in us or MB/s, or is cut short")


def read(log: Log, machine_results: MachineResults) -> Iterator[Finding]:
    title, header, settings, awaited_since = None, None, dict[str, str](), 0
    for number, line in log.lines():
        words = line.split()
        if found := MARK.search(line[:300]):
            _check_has_rows(log, awaited_since)
            title, header, settings, awaited_since = found, None, {}, number
        elif title and line.startswith("#"):
            header = _HEADER.match(line) or header
            notes = ((name, pattern.match(line)) for name, pattern in _NOTES.items())
            settings |= {name: " ".join(note.groups()) for name, note in notes if note}
        elif title and header and _is_row(words):
            size = int(log.read_figure(number, words.pop(0))) if header[1] else None
            is_rate, is_oldest = header[2] == "MB/s", "(Version" in title.string
            decimals = 6 if is_rate and is_oldest else 2
            figure, awaited_since = log.read_figure(number, [*words, ""][0], decimals), 0
            is_on_gpu = title[1].endswith(("CUDA", "ROCM", "NCCL", "RCCL"))
            device = "gpus" if is_on_gpu and settings.get("buffers") != "H H" else "cpu"
            name, facts = (
                f"osu/{title[2].lower().replace(' / ', ' and ')}",
                settings_as_facts(settings),
            )
            unit, value = ("B/s", figure * 1e6) if is_rate else ("s", figure * 1e-6)
            if value:
                yield Result(name, unit, [value], None, device, title[1], size, facts=facts)
    _check_has_rows(log, awaited_since)
