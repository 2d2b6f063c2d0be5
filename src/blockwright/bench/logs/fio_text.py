"""fio's usual output, from version 3. It is put in the shape of fio's JSON, and read as that."""

import re
from collections.abc import Iterator
from typing import Any

from blockwright.bench.logs import fio
from blockwright.bench.logs.log_text import Log
from blockwright.bench.results import Finding, MachineResults
from blockwright.core.units import scale_of

TOOL = "fio"
MARK = re.compile(r": \(g=\d{1,9}\): rw=|: \(groupid=\d{1,9}, jobs=\d{1,9}\): err=")

_NUMBER = r"\d{1,18}(?:\.\d{1,9})?"
_BYTES = r"(?:[KMGT]i|[kMGT])?B"
_SIZES = rf"({_NUMBER})({_BYTES})-({_NUMBER})({_BYTES})"
_PLAN = re.compile(r"(.{1,255}?): \(g=(\d{1,9})\): (rw=.*)")
_JOB = re.compile(r"(.{1,255}?): \(groupid=(\d{1,9}), jobs=(\d{1,9})\): err= ?(\d{1,9})")
_PROCESS = re.compile(r"pid=(\d{1,18})")
# The second rate is in decimal units.
_TOTALS = re.compile(
    rf"(read|write|trim|mixed): IOPS=({_NUMBER})([kM]?), BW=\S{{1,30}} \(({_NUMBER})({_BYTES}/s)\)"
    rf"\(({_NUMBER})({_BYTES})/(\d{{1,18}})msec\)"
)
_MEAN = re.compile(rf"lat \(([num])sec\): min=.{{1,99}}avg= {{0,9}}({_NUMBER}),")
_PERCENTILES = re.compile(r"c?lat percentiles \(([num])sec\)")
_TAIL = re.compile(r"99\.00th=\[ {0,9}(\d{1,18})\]")
_NANOSECONDS = {"n": 1, "u": 1e3, "m": 1e6}

find_faults = fio.find_faults


def _scale(word: str, unit: str) -> float:
    return float(word) * scale_of(unit)[0]


def _read_options(text: str) -> dict[str, str]:
    options = dict(re.findall(r"\b(rw|ioengine|iodepth)=(\w{1,99})", text))
    ranges = [(_scale(*ends[:2]), _scale(*ends[2:])) for ends in re.findall(_SIZES, text[:300])]
    if ranges and all(low == high for low, high in ranges):
        return options | {"bs": ",".join(f"{low:.0f}" for low, _ in ranges)}
    return options | {"bsrange": ",".join(f"{low:.0f}-{high:.0f}" for low, high in ranges)}


def _read_totals(totals: re.Match[str]) -> dict[str, Any]:
    return {
        "iops": _scale(totals[2], f"{totals[3]}IOPS"),
        "bw_bytes": _scale(totals[4], totals[5]),
        "io_bytes": _scale(totals[6], totals[7]),
        "runtime": int(totals[8]),
    }


def read(log: Log, machine_results: MachineResults) -> Iterator[Finding]:
    plans, jobs = dict[tuple[str, ...], dict[str, str]](), list[dict[str, Any]]()
    stats, unit, run = dict[str, Any](), 1.0, 0
    # Under --status-interval, a later report of the same run takes the place of an earlier one.
    reports = dict[tuple[object, ...], list[dict[str, Any]]]()
    for number, line in log.lines():
        if plan := _PLAN.match(line):
            plans[plan.groups()[:2]], run = _read_options(plan[3]), number
        elif job := _JOB.match(line):
            options = plans.get(job.groups()[:2], {"bsrange": "unknown"})
            options = options | ({"numjobs": job[3]} if job[3] != "1" else {})
            named = {"jobname": job[1], "groupid": job[2], "error": int(job[4])}
            jobs.append(named | {"job options": options, "pid": _PROCESS.findall(line) or [number]})
        elif jobs and "IOPS=" in line:
            if not (totals := _TOTALS.match(line)):
                raise log.error(number, "this line is cut short, or has no rate and time")
            stats = jobs[-1][totals[1]] = _read_totals(totals)
        elif mean := _MEAN.match(line):
            stats["lat_ns"] = {"mean": float(mean[2]) * _NANOSECONDS[mean[1]]}
        elif heading := _PERCENTILES.match(line):
            unit = _NANOSECONDS[heading[1]]
        elif tail := _TAIL.search(line):
            stats.setdefault("clat_ns", {"percentile": {"99.000000": int(tail[1]) * unit}})
        elif jobs and line.startswith("Run status group"):  # only now are they all there
            reports[run, *jobs[0]["pid"]], jobs = jobs, []
    for report in reports.values():
        yield from fio.read({"jobs": report}, machine_results)
    if jobs:
        raise log.error(log.last_line, "the log is cut short, before its run status")
