"""Logs of nvbandwidth."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from blockwright.bench.logs.log_text import Log, count_decimals, is_number
from blockwright.bench.results import Finding, MachineResults, Problem, Result, settings_as_facts
from blockwright.core.units import scale_of

TOOL = "nvbandwidth"
MARK = re.compile(r"nvbandwidth Version|PU\(row\) [<>-]{2,3} [CG]PU\(column\)")

_TITLE = re.compile(
    r"(?:([CG]PU)\(row\) ([<>-]{2,3}) ([CG]PU)\(column\))?([^()]{0,40})\((GB/s|ns)\)$"
)
_BANNER = "nvbandwidth Version"
_PROCESS = re.compile(r"^ {0,9}Process {1,9}\d{1,9} \(([\w.-]{1,255})\): device", re.MULTILINE)
_HOST = re.compile(r"^([\w.-]{1,255})\nDevice 0: ", re.MULTILINE)
_SUM = re.compile(r"(?:SUM|&&&& PERF) +(\S+) +(\d{1,20}(?:\.\d{1,9})?)(?: ?[+-]?(?:GB/s|ns))?")
# The bisection test's title has no unit, and each of its rows is named for a pair, as in "0-> 8".
_BISECTION = "Bisect benchmarking"
_ROW = re.compile(r"(\d{1,9}(?:-> {0,9}\d{1,9})?)((?:\s.*)?)")


@dataclass
class _BandwidthMatrix:
    name: str
    ends: tuple[str, str, str]
    """What the rows are, an arrow, and what the columns are."""
    label: str
    facts: dict[str, Any]
    columns: list[str] = field(default_factory=list)
    rows: dict[str, list[str]] = field(default_factory=dict)

    def cells(self) -> Iterator[tuple[str, str, float]]:
        for row, words in self.rows.items():
            for column, word in zip(self.columns, words, strict=True):
                if word != "N/A" and float(word):
                    yield row, column, float(word)

    def _locate(self, row: str, column: str) -> tuple[str, str]:
        """A cell's device and variant."""
        rows, arrow, columns = self.ends
        if "->" in row:
            source, target = row.split("->")
            return f"cuda:{source}", f"GPU {source} -> GPU {target}"
        device = f"cuda:{column if columns == 'GPU' else row}"
        if arrow:
            return device, f"{rows} {row} {arrow} {columns} {column}"
        return device, f"row {row}" if len(self.rows) > 1 else ""

    def results(self) -> Iterator[Result]:
        name, (scale, unit) = f"nvbandwidth/{self.name}", scale_of(self.label)
        for row, column, value in self.cells():
            device, variant = self._locate(row, column)
            yield Result(name, unit, [value * scale], None, device, variant, facts=self.facts)

    def add_line(self, log: Log, number: int, words: list[str]) -> None:
        if not self.columns:
            self.columns = words
            return
        places = [count_decimals(word) for word in words[1:] if word != "N/A"]
        if len(words) != len(self.columns) + 1 or (places and places[-1] < max(*places, 1)):
            raise log.error(number, f"this row is cut short: {len(self.columns)} cells are needed")
        self.rows[words[0]] = words[1:]


def find_faults(log: Log) -> Iterator[Problem]:
    wrong = "Invalid value when checking the pattern"
    failed = r" in expression |^(?:Error|ERROR(?: \S{1,99})?):"
    return log.find_faults("nvbandwidth", "gpus", wrong=wrong, failed=failed)


def _split_row(line: str) -> list[str]:
    """Its label and its cells, or nothing if it is no row."""
    if not (row := _ROW.fullmatch(line)):
        return []
    cells = row[2].split()
    is_row = all(cell == "N/A" or is_number(cell) for cell in cells)
    return [row[1].replace(" ", ""), *cells] if is_row else []


def _read_preamble(text: str, machine_results: MachineResults) -> dict[str, Any]:
    """A run's facts. One over several nodes goes by the name of the first, as in nccl-tests."""
    nodes = list(dict.fromkeys(_PROCESS.findall(text)))
    for host in nodes[:1] or _HOST.findall(text):
        machine_results.add_host(host)
    is_small = "buffer size that is smaller than the default" in text
    return settings_as_facts({"nodes": nodes[1:] and len(nodes), "buffer": is_small and "small"})


def _results_without_sum(
    log: Log, matrix: _BandwidthMatrix, line: int, has_sums: bool
) -> Iterator[Result]:
    """Old versions print no sum. Between GPUs, their matrix is at least known to be square."""
    is_short = matrix.ends[0] == matrix.ends[2] == "GPU" and len(matrix.rows) < len(matrix.columns)
    if has_sums or is_short or not matrix.rows:
        raise log.error(line, f"the log is cut short in {matrix.name}")
    return matrix.results()


def read(log: Log, machine_results: MachineResults) -> Iterator[Finding]:
    has_sums = "\nSUM " in log.text or _BANNER in log.text
    runs = (_read_preamble(text, machine_results) for text in log.text.split(_BANNER))
    test, is_awaited, facts = "test", False, next(runs)
    matrix: _BandwidthMatrix | None = None
    for number, line in log.lines():
        heading = "(GB/s)" if line.startswith(_BISECTION) else line[-200:]
        title = heading.endswith(("(GB/s)", "(ns)")) and _TITLE.search(heading)
        starts = re.fullmatch(r"Running (\S+)\.", line)
        if matrix and (starts or title):
            yield from _results_without_sum(log, matrix, number, has_sums)
            matrix = None
        if starts:
            if is_awaited:
                yield Problem(f"nvbandwidth/{test}", "failed", "it gave no result", device="gpus")
            test, is_awaited = starts[1], True
        elif _BANNER in line:
            facts = next(runs)
        elif line.startswith("Waiv") and is_awaited:
            yield Problem(f"nvbandwidth/{test}", "skipped", "it was waived", device="gpus")
            is_awaited = False
        elif title:
            part = re.search(r"(?i)\b(read\d|write\d|total)\b", title[4])
            name = f"{test}_{part[1].lower()}" if part else test
            ends = title[1], title[2], title[3] or "GPU"
            matrix, is_awaited = _BandwidthMatrix(name, ends, title[5], facts), False
        elif matrix and (total := _SUM.fullmatch(line)):
            values = [value for _, _, value in matrix.cells()]
            if abs(sum(values) - float(total[2])) > 0.01 * (len(values) + 1):
                yield f"{log.name}, line {number}: the cells above do not add up to this sum."
            matrix.name = total[1]
            yield from matrix.results()
            matrix = None
        elif matrix and (words := _split_row(line)):
            matrix.add_line(log, number, words)
    if is_awaited:
        raise log.error(log.last_line, f"the log is cut short in {test}")
    if matrix:
        yield from _results_without_sum(log, matrix, log.last_line, has_sums)
