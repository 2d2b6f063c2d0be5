"""Logs of STREAM and BabelStream."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from blockwright.bench.logs.log_text import Log, count_decimals, is_number
from blockwright.bench.logs.rates import PrintedNumber, RateChecker
from blockwright.bench.results import (
    Finding,
    MachineResults,
    Problem,
    Result,
    format_count,
    settings_as_facts,
)
from blockwright.core.units import scale_of
from blockwright.cpu.probes.memory import ARRAYS_MOVED

TOOL = "STREAM or BabelStream"
MARK = re.compile(r"STREAM version|BabelStream|GPU-STREAM|Function\s{1,99}(?:Best|Rate|[MG]i?B)")

_ARRAYS = ARRAYS_MOVED | {"nstream": 4}
_BANNERS = "STREAM version", "BabelStream", "GPU-STREAM"
_HEADING = re.compile(
    r"(?P<rate>[MG]i?)B(?:ytes)?/s|(?P<least>\bMin\b)|\b(?:Max|Avg|Average|RMS)\b"
)
_SETTINGS = {
    "element": r"This system uses (\d{1,2}) bytes",
    "elements": r"Array size = (\d{1,18})",
    "size": r"Array size: (\d{1,18}\.?\d{0,9} [kMG]i?B)",
    "threads": r"Number of Threads (?:counted|requested) = (\d{1,9})",
    "precision": r"Precision: (float)",
    "implementation": r"Implementation: (.*)",
    "device": r"Using \w{1,20} device (.*)",
    "version": r"Version: (\d{1,3})",
}
_SETTING = re.compile("|".join(_SETTINGS.values()))


@dataclass
class _StreamTable:
    banner: str = ""
    settings: dict[str, str] = field(default_factory=dict)
    columns: list[str | None] = field(default_factory=list)
    label: str = ""
    rows: dict[str, tuple[int, dict[str | None, str]]] = field(default_factory=dict)
    has_verdict: bool = False


def _name_device(text: str) -> str:
    """From text that names BabelStream's implementation."""
    return "gpu" if re.search("CUDA|HIP|OpenCL|SYCL|Thrust", text) else "cpu"


def find_faults(log: Log) -> Iterator[Problem]:
    implementation = re.search(_SETTINGS["implementation"], log.text)
    device = _name_device(implementation[1] if implementation else "")
    wrong = r"^ {0,9}(?i:failed validation|validation failed)"
    return log.find_faults("memory", device, wrong=wrong)


def _array_bytes(log: Log, table: _StreamTable) -> tuple[PrintedNumber | None, str]:
    """And a warning, if the size is mislabelled."""
    if "elements" in table.settings:
        element = int(table.settings.get("element", 8))
        return PrintedNumber(int(table.settings["elements"]) * element, 0), ""
    if "size" not in table.settings:
        return None, ""
    word, unit = table.settings["size"].split()
    size, warning = PrintedNumber.read(word, scale_of(unit)[0]), ""
    kernel, (line, row) = next(iter(table.rows.items()))
    if unit == "MB":
        moved = PrintedNumber.read(row["least"], float(row["rate"]) * scale_of(table.label)[0])
        implied, binary = moved.times(1 / _ARRAYS[kernel]), PrintedNumber.read(word, 2**20)
        if not size.agrees_with(implied) and binary.agrees_with(implied):
            size = binary
            warning = f"{log.name}, line {line}: the rates show that the size is in MiB, not MB."
    power = 2.0 ** round(math.log2(max(size.value, 1)))
    return PrintedNumber(power, 0) if abs(power - size.value) <= size.error else size, warning


def _table_as_findings(
    log: Log, table: _StreamTable, rates: RateChecker, end: int
) -> Iterator[Finding]:
    if not (table.banner or table.columns):
        return
    is_stream = table.banner == _BANNERS[0]
    needed = list(_ARRAYS)[: 5 if int(table.settings.get("version", 0)) >= 3 else 4]
    is_chosen = len(table.rows) == 1 and "copy" not in table.rows  # as with --only Triad
    missing = [] if is_chosen else [name for name in needed if name not in table.rows]
    if missing or (is_stream and not table.has_verdict):
        raise log.error(end, f"the log is cut short, before its {[*missing, 'validation'][0]} line")
    size, warning = _array_bytes(log, table)
    yield from filter(None, [warning])
    device = _name_device(table.settings.get("implementation", ""))
    threads = table.settings.get("threads")
    settings = {name: table.settings.get(name) for name in ("implementation", "device", "element")}
    facts = settings_as_facts(settings)
    precision = table.settings.get("precision", "")
    variant = format_count(int(threads), "thread") if threads else precision
    for kernel, (line, row) in table.rows.items():
        rate = float(row["rate"]) * scale_of(table.label)[0]
        if size and size.value:
            implied = PrintedNumber.read(row["least"]).divide_into(_ARRAYS[kernel] * size.value)
            error = implied.error + implied.value * size.error / size.value
            implied = PrintedNumber(implied.value, error)
            rate = rates.check(line, row["rate"], table.label, implied).value
        if not rate:
            raise log.error(line, "the rate is zero")
        length = round(size.value) if size else None
        yield Result(f"memory/{kernel}", "B/s", [rate], None, device, variant, length, facts=facts)


def _read_header(log: Log, table: _StreamTable, number: int, line: str) -> None:
    headings = list(_HEADING.finditer(line))
    table.columns = [heading.lastgroup for heading in headings]
    if not {"rate", "least"} <= set(table.columns):
        raise log.error(number, "this header lacks a rate or a least time")
    table.label = next(heading["rate"] for heading in headings if heading["rate"]) + "B/s"


def read(log: Log, machine_results: MachineResults) -> Iterator[Finding]:
    table, rates = _StreamTable(), RateChecker(log)
    for number, line in log.lines():
        first, *words = line.split() or [""]
        kernel = first.rstrip(":").lower().replace("mul", "scale")
        banner = next((start for start in _BANNERS if line.startswith(start)), "")
        is_header = first == "Function" and "B" in line
        if table.rows and (banner or is_header):
            yield from _table_as_findings(log, table, rates, number)
            table = _StreamTable()
        if banner:
            table.banner = banner
        elif is_header:
            _read_header(log, table, number, line)
        elif setting := _SETTING.match(line):
            group = setting.lastindex or 1
            table.settings[list(_SETTINGS)[group - 1]] = setting[group]
        elif line.startswith(("Solution Validates", "Failed Validation")):
            table.has_verdict = True
        elif table.columns and kernel in _ARRAYS and all(map(is_number, words[:1])):
            is_whole = len(words) == len(table.columns) and all(map(is_number, words))
            if not is_whole or count_decimals(words[-1]) < count_decimals(words[-2]):
                raise log.error(number, "this row is cut short, or does not fit its header")
            table.rows[kernel] = number, dict(zip(table.columns, words, strict=True))
    yield from _table_as_findings(log, table, rates, log.last_line)
    yield from rates.warnings()
