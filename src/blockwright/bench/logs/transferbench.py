"""Logs of TransferBench: its tests, in columns or as CSV, and the matrices of its p2p preset."""

import re
from collections.abc import Iterator

from blockwright.bench.logs.log_text import Log
from blockwright.bench.logs.rates import PrintedNumber, RateChecker
from blockwright.bench.results import Finding, MachineResults, Problem, Result, settings_as_facts

TOOL = "TransferBench"
MARK = re.compile(r"TransferBench v\d|directional copy peak bandwidth GB/s|Aggregate \(CPU\)")

_BAR = r" {0,16}[|,\N{BOX DRAWINGS LIGHT VERTICAL}] {0,16}"
_FIGURES = rf"{_BAR}([\d.]{{1,20}}) GB/s{_BAR}([\d.]{{1,20}}) ms{_BAR}(\d{{1,18}}) bytes{_BAR}"
_TRANSFER = re.compile(
    rf"Transfer {{1,9}}\d{{1,9}}{_FIGURES}(\w{{1,99}} -> \S{{1,99}} -> \w{{1,99}})"
)
_AGGREGATE = re.compile(rf"Aggregate \(CPU\){_FIGURES}")
_END = re.compile(r"([CG]PU) (\d{1,4})")
_ROW = re.compile(rf"{_END.pattern}[ ,]{{1,9}}(<?->?)[ ,](.*)")
_KINDS = {"Unidirectional": "one_way", "Bidirectional": "both_ways"}


def find_faults(log: Log) -> Iterator[Problem]:
    wrong = r"[Uu]nexpected mismatch|does not match expected"
    return log.find_faults("transferbench", "gpus", wrong=wrong, failed=r"^\[ERROR\]")


def _read_figures(log: Log, number: int, row: re.Match[str], rates: RateChecker) -> float:
    if not log.read_figure(number, row[1]) * log.read_figure(number, row[2]):
        raise log.error(number, "the rate or the time is zero")
    rates.check(number, row[1], "GB/s", PrintedNumber.read(row[2], 1e-3).divide_into(int(row[3])))
    return float(row[1]) * 1e9


def _read_tests(log: Log) -> Iterator[Finding]:
    """A test's transfers run at once, so each is known only with their number."""
    rates, transfers = RateChecker(log), list[tuple[str, int, float]]()
    for number, line in log.lines():
        if row := _TRANSFER.search(line[:300]):
            transfers.append((row[4], int(row[3]), _read_figures(log, number, row, rates)))
        elif (row := _AGGREGATE.search(line[:300])) and transfers:
            facts = settings_as_facts({"at_once": len(transfers) * (len(transfers) > 1)})
            if len(transfers) > 1:
                paths = f"{transfers[0][0]} and {len(transfers) - 1} more"
                rate = _read_figures(log, number, row, rates)
                yield Result("transferbench/total", "B/s", [rate], None, "gpus", paths, int(row[3]))
            for path, size, rate in transfers:
                yield Result(
                    "transferbench/copy", "B/s", [rate], None, "gpus", path, size, facts=facts
                )
            transfers = []
    if transfers:
        raise log.error(log.last_line, "the log is cut short, before this test's aggregate")
    yield from rates.warnings()


def _read_matrices(log: Log) -> Iterator[Result]:
    kind, size, columns, executor = "", None, list[tuple[str, str]](), ""
    for number, line in log.lines():
        if given := re.match(r"Bytes Per Direction[ ,]{1,9}(\d{1,18})", line):
            size = int(given[1])
        elif "directional copy peak bandwidth GB/s" in line:
            kind, columns = _KINDS.get(line.split()[0], ""), []
            executor = line.partition("Executor: ")[2].rstrip(")")
        elif kind and "DST" in line:
            columns = _END.findall(line)
        elif line.startswith("Averages"):
            kind, columns = "", []
        elif columns and (row := _ROW.match(line)):
            if len(words := row[4].replace(",", " ").split()) != len(columns):
                raise log.error(number, f"this row is cut short: {len(columns)} cells are needed")
            for (side, place), word in zip(columns, words, strict=True):
                if word != "N/A" and (rate := log.read_figure(number, word, 2) * 1e9):
                    variant = f"{row[1]} {int(row[2])} {row[3]} {side} {int(place)}"
                    gpu = int(row[2] if row[1] == "GPU" else place)
                    device = f"cuda:{gpu}" if "GPU" in variant else "cpu"
                    name, facts = f"transferbench/{kind}", settings_as_facts({"executor": executor})
                    yield Result(name, "B/s", [rate], None, device, variant, size, facts=facts)
    if kind:
        raise log.error(log.last_line, "the log is cut short, before this matrix's averages")


def read(log: Log, machine_results: MachineResults) -> Iterator[Finding]:
    yield from _read_tests(log)
    yield from _read_matrices(log)
