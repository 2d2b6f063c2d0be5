"""Logs of rocSHMEM's functional tests, in each layout that they have had."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from blockwright.bench.logs.log_text import Log, count_decimals, is_number
from blockwright.bench.logs.rates import PrintedNumber, RateChecker
from blockwright.bench.results import Finding, MachineResults, Result

TOOL = "rocSHMEM"
MARK = re.compile(
    r"Creating Test:|#### Message Size \d|Latency (?:AVG )?\(us\)\s{0,99}Bandwidth \("
)

# Wide columns touch, so each heading is looked for by name.
_HEADINGS = {
    "volume": r"Volume \(B\)",
    "size": r"(?:Msg )?Size \(B\)",
    "count": r"# of timed Msgs",
    "latency": r"Latency(?: AVG)? \(us\)",
    "bandwidth": r"Bandwidth \((?P<label>Gi?B/s)\)",
    "rate": r"(?:Msg|Message) [Rr]ate",
}
_HEADING = re.compile("|".join(f"(?P<{name}>{text})" for name, text in _HEADINGS.items()))
_SETTING = re.compile(r"\b(?:B|PE|W|Z)=\S+")


def _bytes_per_second(
    line: int, row: dict[str, str], size: int, label: str, rates: RateChecker, name: str
) -> float:
    """Latency is of one pass over the volume, or in old logs of one message."""
    implied = PrintedNumber.read(row["latency"], 1e-6).divide_into(float(row.get("volume", size)))
    printed = PrintedNumber.read(row["bandwidth"], 2**30)
    if "ping" in name.lower():
        # Its latency was a round trip, and later half of one.
        forms = implied, implied.times(2), implied.times(0.5)
        implied = next((form for form in forms if form.agrees_with(printed)), implied)
    rate = rates.check(line, row["bandwidth"], label, implied, meant="GiB/s")
    by_count = PrintedNumber.read(row["rate"], size) if "rate" in row else rate
    return (by_count if by_count.error < rate.error and by_count.agrees_with(rate) else rate).value


def _find_row(words: list[str], columns: int) -> list[str]:
    """The longest run of numbers, if it can be a row. Stray text may share its line."""
    stretches = (list(stretch) for is_numeric, stretch in groupby(words, is_number) if is_numeric)
    longest = max(stretches, key=len, default=[])
    is_alone = len(longest) == len(words) > 1
    return longest if is_alone or len(longest) >= max(columns - 1, min(columns, 3)) else []


def read(log: Log, machine_results: MachineResults) -> Iterator[Finding]:
    rates, columns = RateChecker(log), list[str]()
    name, variant, label, size, awaited_since = "test", "", "GiB/s", "", 0
    for number, line in log.lines():
        if "Creating Test:" in line:
            if awaited_since:
                raise log.error(awaited_since, "this test has no results")
            title = line.partition("Creating Test:")[2].strip("# \t")
            variant = " ".join(_SETTING.findall(title))
            name, columns, awaited_since = " ".join(_SETTING.sub("", title).split()), [], number
        elif match := re.match(r"#{3,9} Message Size (\d{1,18}) #", line):
            size, columns, awaited_since = match[1], [], number
        elif "Latency" in line and "Bandwidth" in line:
            headings = list(_HEADING.finditer(line))
            columns, awaited_since = [heading.lastgroup or "" for heading in headings], number
            label = next((heading["label"] for heading in headings if heading["label"]), "")
            if not (label and "latency" in columns and ("size" in columns or size)):
                raise log.error(number, "this header lacks a size, a latency in us or a bandwidth")
            if name == "test" and "Type:" in line:
                name = line.partition("Type:")[2].strip()
        elif columns and (words := _find_row(line.split(), len(columns))):
            if len(words) != len(columns) or count_decimals(words[-1]) < count_decimals(words[-2]):
                raise log.error(number, f"this row is cut short, or lacks {len(columns)} columns")
            row, awaited_since = dict(zip(columns, words, strict=True)), 0
            message = int(float(row.get("size", size)))
            rate = message and _bytes_per_second(number, row, message, label, rates, name)
            details: Any = {"device": "gpus", "variant": variant, "size": message}
            if rate:
                yield Result(f"rocshmem/{name}", "B/s", [message / rate], message, **details)
            elif latency := float(row["latency"]) * 1e-6:
                yield Result(f"rocshmem/{name}/latency", "s", [latency], **details)
    if awaited_since:
        raise log.error(log.last_line, "the log is cut short, before the last test's results")
    yield from rates.warnings()
