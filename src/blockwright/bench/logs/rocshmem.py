"""Logs of rocSHMEM's functional tests, in each layout that they have had."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from blockwright.bench.logs.log_text import Log, count_decimals, is_number
from blockwright.bench.logs.rates import PrintedNumber, RateChecker
from blockwright.bench.results import Finding, MachineResults, Problem, Result, settings_as_facts

TOOL = "rocSHMEM"

# rocSHMEM's driver names each log for its settings, and starts it with the command that it ran.
_LOG_NAME = re.compile(r"(\w{1,99})_n(\d{1,9})_w(\d{1,9})_z(\d{1,9})(?:_(v?\d{1,18})B)?")
_COMMAND = re.compile(rf">> {{0,9}}(?:[^>\n]{{0,999}}/)?{_LOG_NAME.pattern}(?:\.retry)?\.log")
MARK = re.compile(
    r"Creating Test:|#### Message Size \d|Latency (?:AVG )?\(us\)\s{0,99}Bandwidth \("
    rf"|(?m:^# [^>\n]{{1,2000}}){_COMMAND.pattern}"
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
_SETTING = re.compile(r"\b(B|PE|W|Z)=(\S+)")


@dataclass
class _RocshmemTest:
    name: str = "test"
    launch: dict[str, str] = field(default_factory=dict)
    """The back end, and the numbers of PEs, work-groups and threads."""
    settings: dict[str, Any] = field(default_factory=dict)
    is_from_driver: bool = False
    has_title: bool = False
    columns: list[str] = field(default_factory=list)
    label: str = "GiB/s"
    size: int | None = None
    """Of the next row, in the oldest layout."""
    tables: int = 0
    awaited_since: int = 0

    @classmethod
    def from_log_name(cls, match: re.Match[str] | None) -> "_RocshmemTest":
        if not match:
            return cls()
        launch = dict(zip(("PE", "W", "Z"), match.groups()[1:4], strict=True))
        return cls(match[1], launch, {"max": match[5]}, is_from_driver=True)

    def with_title(self, title: str, line: int) -> "_RocshmemTest":
        """A title that states its settings overrides the name of the log."""
        name, launch = " ".join(_SETTING.sub("", title).split()), dict(_SETTING.findall(title))
        launch = launch or (self.launch if self.is_from_driver else {})
        return _RocshmemTest(
            name, launch, self.settings, self.is_from_driver, has_title=True, awaited_since=line
        )

    def read_header(self, log: Log, number: int, line: str) -> None:
        headings = list(_HEADING.finditer(line))
        self.columns, self.awaited_since = [heading.lastgroup or "" for heading in headings], number
        self.label = next((heading["label"] for heading in headings if heading["label"]), "")
        has_size = "size" in self.columns or self.size is not None
        if not (self.label and "latency" in self.columns and has_size):
            raise log.error(number, "this header lacks a size, a latency in us or a bandwidth")
        self.tables += "size" in self.columns
        if "Type:" in line and not self.has_title:
            self.name = line.partition("Type:")[2].strip()

    def describe(self, size: int) -> dict[str, Any]:
        """A test runs once for each element type, and prints their tables without naming them."""
        table = self.tables if self.has_title and self.tables > 1 else 0
        return {
            "device": "gpus",
            "variant": " ".join(f"{name}={value}" for name, value in self.launch.items()),
            "size": size,
            "facts": settings_as_facts(self.settings | {"table": table}),
        }

    def finish(self, log: Log) -> Iterator[Problem]:
        if not self.awaited_since:
            return
        if self.columns or self.size is not None or not (self.is_from_driver and self.has_title):
            raise log.error(self.awaited_since, "the log is cut short, before this test's results")
        # The driver's suites include tests that only check, such as Init.
        yield Problem(f"rocshmem/{self.name}", "skipped", "it printed no figures", device="gpus")


def find_faults(log: Log) -> Iterator[Problem]:
    wrong = r"(?:[Vv]alidation|[Vv]erification) (?:error|failed)"
    failed = r"^(?:error = \d|error: '?hip|Error allocating|Deregistration Error|FAILED: )"
    return log.find_faults("rocshmem", "gpus", wrong=wrong, failed=failed)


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


def _read_row(
    log: Log, test: _RocshmemTest, number: int, words: list[str], rates: RateChecker
) -> Iterator[Result]:
    if len(words) != len(test.columns) or count_decimals(words[-1]) < count_decimals(words[-2]):
        raise log.error(number, f"this row is cut short, or lacks {len(test.columns)} columns")
    row, name = dict(zip(test.columns, words, strict=True)), f"rocshmem/{test.name}"
    size = int(float(row["size"])) if "size" in row else test.size or 0
    if rate := size and _bytes_per_second(number, row, size, test.label, rates, test.name):
        yield Result(name, "B/s", [size / rate], size, **test.describe(size))
    elif latency := float(row["latency"]) * 1e-6:
        yield Result(f"{name}/latency", "s", [latency], **test.describe(size))


def read(log: Log, machine_results: MachineResults) -> Iterator[Finding]:
    rates = RateChecker(log)
    test = _RocshmemTest.from_log_name(_LOG_NAME.search(Path(log.name).name))
    for number, line in log.lines():
        if line.startswith("# ") and (command := _COMMAND.search(line[-1200:])):
            yield from test.finish(log)
            test = _RocshmemTest.from_log_name(command)
            test.awaited_since = number
            if buffer := re.search(r"-localbuftype (?!heap)(\w+)", line):
                test.settings["buffer"] = buffer[1]
        elif "Creating Test:" in line:
            if test.has_title:
                yield from test.finish(log)
            test = test.with_title(line.partition("Creating Test:")[2].strip("# \t"), number)
        elif match := re.match(r"#{3,9} Message Size (\d{1,18}) #", line):
            test.tables += test.size is None or int(match[1]) <= test.size
            test.size, test.columns, test.awaited_since = int(match[1]), [], number
        elif "Latency" in line and "Bandwidth" in line and _HEADING.search(line):
            test.read_header(log, number, line)
        elif test.columns and line[:1].isdigit() and line.endswith((" inf", "nan")):
            test.awaited_since = 0
            yield Problem(f"rocshmem/{test.name}", "skipped", "it was not timed", device="gpus")
        elif test.columns and (words := _find_row(line.split(), len(test.columns))):
            test.awaited_since = 0
            yield from _read_row(log, test, number, words, rates)
        elif test.awaited_since and len(words := line.split()) > 2 and all(map(is_number, words)):
            raise log.error(number, "this row has no header with a latency in us and a bandwidth")
    yield from test.finish(log)
    yield from rates.warnings()
