"""Logs of nvbandwidth."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from blockwright.bench.logs.log_text import Log, count_decimals, is_number
from blockwright.bench.results import Finding, MachineResults, Problem, Result
from blockwright.core.units import scale_of

TOOL = "nvbandwidth"
MARK = re.compile(r"nvbandwidth Version|PU\(row\) [<>-]{2,3} [CG]PU\(column\)")

_TITLE = re.compile(
    r"(?:([CG]PU)\(row\) ([<>-]{2,3}) ([CG]PU)\(column\))?([^()]{0,40})\((GB/s|ns)\)$"
)


@dataclass
class _BandwidthMatrix:
    name: str
    ends: tuple[str, str, str]
    """What the rows are, an arrow, and what the columns are."""
    label: str
    columns: list[str] = field(default_factory=list)
    rows: dict[str, list[str]] = field(default_factory=dict)

    def cells(self) -> Iterator[tuple[str, str, float]]:
        for row, words in self.rows.items():
            for column, word in zip(self.columns, words, strict=True):
                if word != "N/A" and float(word):
                    yield row, column, float(word)

    def results(self) -> Iterator[Result]:
        (scale, unit), (rows, arrow, columns) = scale_of(self.label), self.ends
        for row, column, value in self.cells():
            yield Result(
                f"nvbandwidth/{self.name}",
                unit,
                [value * scale],
                device=f"cuda:{column if columns == 'GPU' else row}",
                variant=f"{rows} {row} {arrow} {columns} {column}" if arrow else "",
            )

    def add_line(self, log: Log, number: int, words: list[str]) -> None:
        if not self.columns:
            self.columns = words
            return
        places = [count_decimals(word) for word in words[1:] if word != "N/A"]
        if len(words) != len(self.columns) + 1 or (places and places[-1] < max(*places, 1)):
            raise log.error(number, f"this row is cut short: {len(self.columns)} cells are needed")
        self.rows[words[0]] = words[1:]


def _is_cell(word: str) -> bool:
    return word == "N/A" or is_number(word)


def _results_without_sum(
    log: Log, matrix: _BandwidthMatrix, line: int, has_sums: bool
) -> Iterator[Result]:
    """Old versions print no sum. Between GPUs, their matrix is at least known to be square."""
    is_short = matrix.ends[0] == matrix.ends[2] == "GPU" and len(matrix.rows) < len(matrix.columns)
    if has_sums or is_short or not matrix.rows:
        raise log.error(line, f"the log is cut short in {matrix.name}")
    return matrix.results()


def read(log: Log, machine_results: MachineResults) -> Iterator[Finding]:
    has_sums = "\nSUM " in log.text or "nvbandwidth Version" in log.text
    test, is_awaited = "test", False
    matrix: _BandwidthMatrix | None = None
    for number, line in log.lines():
        words = line.split()
        title = line.endswith(("(GB/s)", "(ns)")) and _TITLE.search(line[-200:])
        starts = re.fullmatch(r"Running (\S+)\.", line)
        if matrix and (starts or title):
            yield from _results_without_sum(log, matrix, number, has_sums)
            matrix = None
        if starts:
            if is_awaited:
                yield Problem(f"nvbandwidth/{test}", "failed", "it gave no result", device="gpus")
            test, is_awaited = starts[1], True
        elif line.startswith("Waiv") and is_awaited:
            yield Problem(f"nvbandwidth/{test}", "skipped", "it was waived", device="gpus")
            is_awaited = False
        elif title:
            part = re.search(r"(?i)\b(read\d|write\d|total)\b", title[4])
            name = f"{test}_{part[1].lower()}" if part else test
            matrix = _BandwidthMatrix(name, (title[1], title[2], title[3] or "GPU"), title[5])
            is_awaited = False
        elif matrix and len(words) == 3 and words[0] == "SUM" and is_number(words[2]):
            values = [value for _, _, value in matrix.cells()]
            if abs(sum(values) - float(words[2])) > 0.01 * (len(values) + 1):
                yield f"{log.name}, line {number}: the cells above do not add up to this sum."
            matrix.name = words[1]
            yield from matrix.results()
            matrix = None
        elif matrix and words and words[0].isdecimal() and all(map(_is_cell, words)):
            matrix.add_line(log, number, words)
    if is_awaited:
        raise log.error(log.last_line, f"the log is cut short in {test}")
    if matrix:
        yield from _results_without_sum(log, matrix, log.last_line, has_sums)
