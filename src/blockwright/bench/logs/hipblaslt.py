"""Logs of `hipblaslt-bench`, whose columns vary by version."""

import re
from collections.abc import Iterator
from typing import Any

from blockwright.bench.logs.log_text import Log
from blockwright.bench.logs.rates import PrintedNumber, RateChecker
from blockwright.bench.machine.cases import describe_product
from blockwright.bench.results import (
    Finding,
    MachineResults,
    Problem,
    Result,
    group_by,
    settings_as_facts,
)

TOOL = "hipblaslt-bench"
MARK = re.compile(r"hipBLASLt version|hipblaslt-Gflops")

_RATE, _BANDWIDTH = "hipblaslt-Gflops", "hipblaslt-GB/s"
_SIZES = "m", "n", "k", "batch_count"
_SETTINGS = "transA", "transB", "d_type", "compute_type", "activation_type", "bias_vector", "beta"
_TYPES = {"f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16", "f8": "float8"}


def find_faults(log: Log) -> Iterator[Problem]:
    failed = r"^(?:hip error code|hipBLASLt status error|error: NO solution found)"
    return log.find_faults("compute", "gpu", failed=failed)


def _name_type(row: dict[str, str]) -> str:
    """That of the operands. Old versions print only the result's."""
    if "xf32" in row.get("compute_type", ""):
        return "tf32"
    word = row.get("a_type", "gemm").partition("_")[0]
    return _TYPES.get(word, word)


def _read_row(log: Log, number: int, row: dict[str, str], rates: RateChecker) -> Iterator[Result]:
    m, n, k, batch = (int(log.read_figure(number, row.get(name, "1"))) for name in _SIZES)
    for name in (_RATE, "us"):
        log.read_figure(number, row[name])
    implied = PrintedNumber.read(row["us"], 1e-6).divide_into(2 * m * n * k * batch)
    rate = rates.check_flops(number, PrintedNumber.read(row[_RATE], 1e9), implied)
    settings = {name: row[name] for name in _SETTINGS if row.get(name, "0") not in ("0", "none")}
    details: Any = {"device": "gpu", "facts": settings_as_facts(settings)}
    details |= describe_product(m, n, k, batch)
    yield Result(f"compute/{_name_type(row)}", "FLOP/s", [rate], **details)
    if moved := log.read_figure(number, row.get(_BANDWIDTH, "0")) * 2**30:  # labelled GB/s
        yield Result(f"hipblaslt/{_name_type(row)}/bandwidth", "B/s", [moved], **details)


def read(log: Log, machine_results: MachineResults) -> Iterator[Finding]:
    """A run that tries several algorithms ends with the winner, which alone is its result."""
    rates, columns, run, contenders = RateChecker(log), list[str](), 0, 1
    rows: list[tuple[int, list[Result]]] = []
    for number, line in log.lines():
        cells = [cell.strip() for cell in re.sub(r"^\[\d{1,9}\]:?", "", line).split(",")]
        if supported := re.match(r"Is supported (\d{1,9})", line):
            run, contenders = run + 1, int(supported[1])
        elif line.startswith("Winner"):
            contenders = 1
        elif _RATE in cells:
            if not {*_SIZES[:3], "us"} <= set(columns := cells):
                raise log.error(number, "this header lacks m, n, k or us")
        elif columns and cells[0] in ("N", "T", "C"):
            if len(cells) != len(columns):
                raise log.error(number, f"this row is cut short, or lacks {len(columns)} columns")
            row, columns = dict(zip(columns, cells, strict=True)), []
            if contenders == 1:
                rows.append((run or -number, list(_read_row(log, number, row, rates))))
    if columns or contenders > 1:
        raise log.error(log.last_line, "the log is cut short, before its last result")
    for of_run in group_by(rows, lambda row: row[0]).values():
        yield from of_run[-1][1]
    yield from rates.warnings()
