"""Lines of SuperBench's `cublaslt_gemm`: m, n, k, the batch, microseconds and TFLOPS."""

import re
from collections.abc import Iterator

from blockwright.bench.logs.log_text import Log
from blockwright.bench.logs.rates import PrintedNumber, RateChecker
from blockwright.bench.machine.cases import describe_product
from blockwright.bench.results import Finding, MachineResults, Problem, Result

TOOL = "cublaslt_gemm"
# It has no banner. One line is too few for a host's name before it to have been taken off.
MARK = re.compile(
    r"^(?:[\w.-]{1,99}:)?[ \t]{0,9}"
    + r"(\d{1,9})[ \t]{1,16}" * 4
    + r"(\d{1,12}\.\d{6})(?:[ \t]{1,16}([\d.]{1,20}))?[ \t]{0,16}$",
    re.MULTILINE,
)


def find_faults(log: Log) -> Iterator[Problem]:
    return log.find_faults("compute", "gpu", failed="cuBLAS call .{0,999} failed")


def read(log: Log, machine_results: MachineResults) -> Iterator[Finding]:
    rates = RateChecker(log)
    for number, line in log.lines():
        if row := MARK.match(line):
            m, n, k, batch = map(int, row.groups()[:4])
            log.read_figure(number, row[6] or "", 6)
            implied = PrintedNumber.read(row[5], 1e-6).divide_into(
                m * n * (2 * k - 1) * (batch or 1)
            )
            rate = rates.check_flops(number, PrintedNumber.read(row[6], 1e12), implied)
            case = describe_product(m, n, k, batch)
            yield Result("compute/gemm", "FLOP/s", [rate], device="gpu", **case)
    yield from rates.warnings()
