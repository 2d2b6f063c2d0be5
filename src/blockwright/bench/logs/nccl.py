"""Logs of nccl-tests and rccl-tests."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from blockwright.bench.logs.log_text import Log, is_number
from blockwright.bench.logs.rates import PrintedNumber, RateChecker
from blockwright.bench.machine.bus_bandwidth import bus_factor, collective_result
from blockwright.bench.results import Finding, MachineResults, Problem, settings_as_facts
from blockwright.core.units import scale_of

TOOL = "nccl-tests or rccl-tests"
MARK = re.compile(r"# nThread:? \d|# Collective test starting|algbw {1,99}busbw")

_DEBUG = re.compile(r"(?:[A-Za-z][\w.-]{0,63}:\d{1,9}:\d{1,9} \[\d{1,4}\] |[NR]CCL version ).*")
_RANK = re.compile(r"Rank +(\d{1,9}) +(?:Group +(-?\d{1,9}) )?.*?\bon +(\S+) device")
_START = re.compile(r"# (?:nThread|Collective test starting)")
# The options on the nThread line that change what is timed, and their defaults.
_OPTIONS = {"nThread": 1, "nGpus": 1, "agg iters": 1, "graph": 0, "unalign": 0}
# What nccl-tests prints in place of the out-of-place columns, if it leaves them out.
_BLANK_HALF = " " * 32
_NAMES = {"alltoall": "all_to_all", "sendrecv": "send_receive"}
_TIMES = "time", "cputime"


class _NcclRow(NamedTuple):
    line: int
    common: dict[str, str]
    halves: list[dict[str, str]]
    """The columns for out of place, and those for in place. rccl-tests may print only one."""

    @property
    def first_timed(self) -> dict[str, str]:
        return next((half for half in self.halves if half["busbw"] != "N/A"), self.halves[0])


class _NcclHeader:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = [name for name in names if name != "timestamp"]
        self.starts = [i for i, name in enumerate(self.names) if name in _TIMES]
        self.rate_label, self.time_scale = "GB/s", 1e-6

    def read_units(self, line: str) -> None:
        if rate := re.search(r"\(([KMG]i?B/s)\)", line):
            self.rate_label = rate[1].replace("KB", "kB")
        if time := re.search(r"\(([num]?s)\)", line):
            self.time_scale = scale_of(time[1])[0]

    def fill_blank_redop(self, words: list[str]) -> list[str]:
        """An old all-to-all leaves its redop blank."""
        index = self.names.index("redop") if "redop" in self.names else len(words)
        is_blank = index < len(words) and not words[index][0].isalpha()
        return [*words[:index], "", *words[index:]] if is_blank else words

    def fill_blank_half(self, line: str) -> str:
        common, blank, rest = line.partition(_BLANK_HALF)
        if not (blank and len(self.starts) == 2 and 0 <= self.starts[0] - len(common.split()) <= 1):
            return line
        return f"{common}{' N/A' * (self.starts[1] - self.starts[0])} {rest}"

    def parse_row(self, line: int, words: Sequence[str]) -> _NcclRow:
        ends = [*self.starts, len(self.names)]
        common, *halves = (
            dict(zip(self.names[start:end], words[start:end], strict=True))
            for start, end in zip([0, *self.starts], ends, strict=True)
        )
        return _NcclRow(line, common, halves)


@dataclass
class _NcclTest:
    name: str = ""
    is_open: bool = False
    settings: dict[str, int | str] = field(default_factory=dict)
    groups: dict[str | None, dict[str, str]] = field(default_factory=dict)
    """The host of each rank, in each of the groups that NCCL_TESTS_SPLIT makes."""
    is_only_out_of_place: bool = False
    header: _NcclHeader | None = None
    rows: list[_NcclRow] = field(default_factory=list)
    out_of_bounds: int = 0

    @property
    def ranks(self) -> dict[str, str]:
        """The table is printed by rank 0, for its own group."""
        return next(iter(self.groups.values()), {})

    @property
    def largest_row(self) -> _NcclRow:
        return max(self.rows, key=lambda row: int(row.common["size"]))


def find_faults(log: Log) -> Iterator[Problem]:
    failed = (
        r"Avg bus bandwidth[^\n]{0,40}FAILED|Test (?:(?:NCCL|CUDA|HIP) )?failure|Test timeout"
        r"|Invalid number of GPUs"
    )
    return log.find_faults("collectives", "gpus", failed=failed)


def _element_bytes(row: _NcclRow) -> int:
    name = row.common.get("type", "")
    bits = re.search(r"\d+", name)
    return max(int(bits[0][:3]) // 8, 1) if bits else {"half": 2, "double": 8}.get(name, 4)


def _guess_collective(test: _NcclTest) -> str:
    """Old logs do not name the collective, but each has its own pattern of columns."""
    row = test.largest_row
    common, half = row.common, row.first_timed
    reduces = common.get("redop", "") not in ("", "none")
    is_whole = common.get("count") == str(int(common["size"]) // _element_bytes(row))
    if common.get("root", "-1") != "-1":
        return "reduce" if reduces else "broadcast" if is_whole else "gather_or_scatter"
    if is_whole:
        has_no_factor = half["algbw"] == half["busbw"] and len(test.ranks) > 2
        return "send_receive" if has_no_factor or not reduces else "all_reduce"
    if reduces:
        return "reduce_scatter"
    if half["algbw"] == half["busbw"] and is_number(half["busbw"]) and float(half["busbw"]) >= 1:
        return "hypercube"
    checks = [half.get("#wrong", half.get("error")) for half in row.halves]
    is_half_checked = checks[-1] == "N/A" != checks[0]
    return "all_to_all" if common.get("redop") == "" or is_half_checked else "all_gather"


def _count_ranks(test: _NcclTest, name: str) -> int:
    """Where the Rank lines are missing, the fewest that explain the two bandwidths."""
    row = test.largest_row
    half, size, count = row.first_timed, int(row.common["size"]), row.common.get("count", "")
    local_ranks = max(int(test.settings.get("nThread", 1)) * int(test.settings.get("nGpus", 1)), 1)
    if test.ranks or not (is_number(half["algbw"]) and is_number(half["busbw"])):
        return len(test.ranks) or local_ranks
    if name == "hypercube" and is_number(count) and float(count):
        # Its two bandwidths are equal, but its count is of one rank's share.
        return max(round(size / _element_bytes(row) / float(count)), 1)
    algorithm, bus = (PrintedNumber.read(half[column]) for column in ("algbw", "busbw"))
    for ranks in range(local_ranks, 4097, local_ranks):
        expected = algorithm.times(bus_factor(name, ranks))
        if abs(expected.value - bus.value) <= expected.error + bus.error:
            return ranks
    return local_ranks


def _count_wrong(half: dict[str, str]) -> int:
    """The old `error` column is a distance, with an asterisk if it is too far."""
    count = half.get("#wrong", "").rstrip("*")
    return int(float(count)) if is_number(count) else int("*" in half.get("error", ""))


def _test_as_findings(log: Log, test: _NcclTest, rates: RateChecker) -> Iterator[Finding]:
    if not (test.rows and test.header):
        return
    name, header = _NAMES.get(test.name, test.name) or _guess_collective(test), test.header
    if not test.name:
        yield f"{log.name} does not name its collective. Its columns are those of {name}."
    ranks, wrong = _count_ranks(test, name), 0
    factor = bus_factor(name, ranks) or 1
    counts = {"groups": len(test.groups), "nodes": len(set(test.ranks.values()))}
    options = test.settings | {noun: count for noun, count in counts.items() if count > 1}
    for line, common, halves in test.rows:
        size, root = int(common["size"]), common.get("root", "0")
        facts = settings_as_facts(options | {"root": "" if root in ("0", "-1") else root})
        type_and_op = common.get("type", ""), common.get("redop", "")
        settings = [word for word in type_and_op if word not in ("", "float", "sum", "none")]
        for index, half in enumerate(halves if size else ()):
            time = half.get("time") or half["cputime"]
            if time == "N/A":
                continue
            if not (is_number(time) and float(time) and is_number(half["busbw"])):
                raise log.error(line, f"{time!r} and {half['busbw']!r} are not a time and a rate")
            implied = PrintedNumber.read(time, header.time_scale).divide_into(size * factor)
            bus = half["busbw"] if ranks > 1 else half["algbw"]
            rate = rates.check(line, bus, header.rate_label, implied).value or implied.value
            wrong += (wrong_here := _count_wrong(half))
            yield collective_result(
                name,
                [size * factor / rate],
                in_place=index == len(halves) - 1 and not test.is_only_out_of_place,
                size=size,
                ranks=ranks,
                settings=settings,
                facts=facts,
                device="gpus",
                wrong=wrong_here,
            )
    if test.out_of_bounds and not wrong:
        reason = f"{log.name} counts {test.out_of_bounds} values out of bounds"
        yield Problem(f"collectives/{name}", "wrong", reason, device="gpus")


def _read_comment(test: _NcclTest, line: str, machine_results: MachineResults) -> None:
    words = line[1:].split()
    if words[:1] == ["Rank"] and (rank := _RANK.search(line[:400])):
        test.groups.setdefault(rank[2], {})[rank[1]] = rank[3]
        if rank[1] == "0" and rank[3] != "localhost":
            machine_results.add_host(rank[3])
    elif line.startswith("# nThread"):
        test.is_open = True
        for option, default in _OPTIONS.items():
            if (value := re.search(rf"{option}:? (\d{{1,4}})", line)) and int(value[1]) != default:
                test.settings[option.replace(" ", "_")] = int(value[1])
    elif line.startswith("# Blocking Enabled"):
        test.settings["blocking"] = 2 if "no barrier" in line else 1
    elif words == ["out-of-place"]:
        test.is_only_out_of_place = True
    elif line.startswith("# Collective test starting:"):
        test.is_open, test.name = True, words[-1].removesuffix("_mpi").removesuffix("_perf")
    elif {"size", "algbw", "busbw"} <= set(words):
        test.is_open, test.header = True, _NcclHeader(words)
        test.settings["cputime"] = int("cputime" in words)
    elif words[:1] == ["(B)"] and test.header:
        test.header.read_units(line)
    elif count := re.match(r"# Out of bounds values *: *(\d{1,18})", line):
        test.out_of_bounds = int(count[1])


def _from_row_start(words: list[str], columns: int) -> list[str]:
    """A row starts with its size and its count. After stray text, it must be whole."""
    for index, pair in enumerate(pairwise(words)):
        if pair[0].isdigit() and pair[1].isdigit():
            rest = words[index : index + columns]
            is_whole = len(rest) >= columns - 1 and rest[2][0].isalpha()
            if index == 0 or (is_whole and sum(map(is_number, rest)) > columns // 2):
                return words[index:]
    return []


def read(log: Log, machine_results: MachineResults) -> Iterator[Finding]:
    test, rates, pending, started = _NcclTest(), RateChecker(log), list[str](), 0
    for number, text in log.lines():
        # On some GPUs, rccl-tests prints a remark with no line end before its first line.
        starts_anew = _START.search(text)
        line = text[starts_anew.start() :] if starts_anew else text
        if line.startswith("#"):
            if pending and (starts_anew or line.startswith("# Avg bus")):
                raise log.error(started, "this row is cut short")
            if starts_anew and test.rows:
                raise log.error(test.rows[-1].line, "the test stops here, and another starts")
            _read_comment(test, line, machine_results)
            if line.startswith("# Avg bus"):
                yield from _test_as_findings(log, test, rates)
                test = _NcclTest()
        elif header := test.header:
            # The library's messages can land in the middle of a row.
            line = _DEBUG.sub("", line[:1000]) if "CCL " in line else line
            words = (line if pending else header.fill_blank_half(line)).split()
            if not pending:
                words = _from_row_start(words, len(header.names))
            if not words or not is_number(words[0]):
                continue
            if pending and re.match(r"\d+ +\d+ +[a-z]", line):  # a size, a count and a type
                raise log.error(started, "this row does not fit the header above it")
            started = started if pending else number
            whole = header.fill_blank_redop(pending := pending + words)
            if len(whole) >= len(header.names):
                row, pending = header.parse_row(started, whole), []
                needed = all({"algbw", "busbw"} <= set(half) for half in row.halves)
                size, beyond = row.common.get("size", ""), whole[len(header.names) :][:1]
                has_size = is_number(size) and size.isdecimal()
                if not (row.halves and needed and has_size) or any(map(is_number, beyond)):
                    raise log.error(started, "this row does not fit the header above it")
                test.rows.append(row)
    if test.is_open:
        raise log.error(log.last_line, "the log is cut short, before '# Avg bus bandwidth'")
    yield from rates.warnings()
