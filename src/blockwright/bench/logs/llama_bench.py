"""The Markdown table of llama.cpp's `llama-bench`. It has a column for each setting in use."""

import re
from collections.abc import Iterator

from blockwright.bench.logs.log_text import Log
from blockwright.bench.machine import cases
from blockwright.bench.results import (
    Finding,
    MachineResults,
    Problem,
    Result,
    join_labels,
    settings_as_facts,
)

TOOL = "llama-bench"
MARK = re.compile(r"\| {0,32}test {0,32}\| {0,32}t/s {0,32}\|")

_TEST = re.compile(r"(?:pp ?(\d{1,9}))?\+?(?:tg ?(\d{1,9}))?(?: @ d(\d{1,9}))?")
_NOT_SETTINGS = "model", "size", "params", "test", "t/s"


def find_faults(log: Log) -> Iterator[Problem]:
    return log.find_faults("throughput", "cpu", failed=r"^\w{1,99}: error: failed to ")


def _read_row(log: Log, number: int, row: dict[str, str]) -> Iterator[Result]:
    if not (test := _TEST.fullmatch(row["test"])) or not (test[1] or test[2]):
        raise log.error(number, f"{row['test'][:40]!r} is no test, such as pp512 or tg128")
    inputs, outputs, depth = (int(count or 0) for count in test.groups())
    # It divides all of a test's tokens by its time.
    figure = cases.TOTAL_TOKENS if inputs else cases.OUTPUT_TOKENS
    case = join_labels(cases.name_lengths(inputs, outputs), f"after {depth}" * bool(depth))
    name = cases.name_throughput(
        row.get("model", TOOL), case, figure if outputs else cases.INPUT_TOKENS
    )
    is_cpu = row.get("backend", "CPU") in ("CPU", "BLAS") or row.get("ngl") == "0"
    facts = settings_as_facts({key: cell for key, cell in row.items() if key not in _NOT_SETTINGS})
    if rate := log.read_figure(number, row["t/s"].partition(" ")[0]):
        yield Result(name, "tokens/s", [rate], device="cpu" if is_cpu else "gpu", facts=facts)


def read(log: Log, machine_results: MachineResults) -> Iterator[Finding]:
    columns = list[str]()
    for number, line in log.lines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if MARK.search(line):
            columns = cells
        elif columns and line.startswith("|") and line.strip("|-: "):
            if len(cells) != len(columns):
                raise log.error(number, f"this row is cut short, or lacks {len(columns)} columns")
            yield from _read_row(log, number, dict(zip(columns, cells, strict=True)))
