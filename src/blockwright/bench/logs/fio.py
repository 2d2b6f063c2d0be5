"""fio's JSON."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from blockwright.bench.logs.log_text import Log
from blockwright.bench.result_json import is_number
from blockwright.bench.results import Finding, MachineResults, Problem, Result, settings_as_facts

TOOL = "fio"
MARK = re.compile(r'"(?:fio version|jobname)"')
JSON_KEY = "fio version"

# Each but the last has its place in `bs`. The last is their sum, under `unified_rw_reporting`.
_DIRECTIONS = "read", "write", "trim", "mixed"
_MIXED_SIZES = "bssplit", "bsrange", "blocksize_range", "read_iolog"
# The options that say how long a job ran or how it is reported, and those shown in other ways.
_NOT_SETTINGS = re.compile(
    r"name|description|bs|blocksize|runtime|time_based|ramp_time|startdelay|loops|randseed|thread"
    r"|stonewall|wait_for\w*|new_group|\w+_reporting|\w*percentile\w*|write_\w+log|log_\w+"
)


class _JobGroup(NamedTuple):
    """Jobs that ran side by side, in one direction."""

    group: Any
    host: str
    name: str
    variant: str
    size: int | None


def find_faults(log: Log) -> Iterator[Problem]:
    return log.find_faults("disk", "disk", failed=r"fio: terminating on signal")


def _list_jobs(data: dict[str, Any]) -> list[dict[str, Any]]:
    return list(data["client_stats"] if "client_stats" in data else data["jobs"])


def is_interim(data: dict[str, Any], following: dict[str, Any]) -> bool:
    """Under --status-interval, each report covers all of the run until then."""
    gap = following.get("timestamp_ms", 0) - data.get("timestamp_ms", 0)
    jobs = _list_jobs(following)
    options = {job["jobname"]: job.get("job options") for job in jobs}
    is_same_run = data.get("global options") == following.get("global options") and all(
        options.get(job["jobname"]) == job.get("job options") for job in _list_jobs(data)
    )
    longest = (job.get(side, {}).get("runtime", 0) for job in jobs for side in _DIRECTIONS)
    return bool(is_same_run and 0 < gap < max(longest, default=0))


def _request_bytes(text: str, stats: dict[str, Any]) -> int | None:
    """To fio, 4k is 4,096 and 4KiB is 4,000, unless `kb_base` swaps them."""
    if not (match := re.fullmatch(r"(\d{1,12})([kmg]?)(i?)b?", text.lower())):
        return None
    power = " kmg".index(match[2] or " ")
    sizes = [int(match[1]) * base**power for base in ((1000, 1024) if match[3] else (1024, 1000))]
    mean = stats["io_bytes"] / stats["total_ios"] if stats.get("total_ios") else sizes[0]
    if mean in sizes:
        return int(mean)
    # A ramp leaves the counts a little apart. A group shows the options of its first job alone.
    return sizes[0] if mean / 1.5 < sizes[0] < mean * 1.5 else None


def _describe_requests(
    options: dict[str, str], direction: str, stats: dict[str, Any]
) -> tuple[str, int | None]:
    """The variant and the size. Requests of several sizes have the first, and others the second."""
    for option in _MIXED_SIZES:
        if option in options:
            return f"{option}={options[option]}", None
    text = options.get("bs", options.get("blocksize", "4k"))
    sizes = [size or "4k" for size in re.split("[,:]", text)]
    if len(set(sizes)) > 1 and (direction == "mixed" or options.get("bs_is_seq_rand", "0") != "0"):
        return f"bs={text}", None
    return "", _request_bytes(sizes[min(_DIRECTIONS.index(direction), len(sizes) - 1)], stats)


def _rate(stats: dict[str, Any]) -> float:
    return float(stats["bw_bytes"] if "bw_bytes" in stats else stats["bw"] * 1024)


def _sum_jobs(
    group: _JobGroup, jobs: list[dict[str, Any]], settings: dict[str, str]
) -> Iterator[Finding]:
    name = group.name
    if any(
        abs(1e3 * stats["io_bytes"] / max(stats["runtime"], 1) / _rate(stats) - 1) > 0.015
        for stats in jobs
    ):
        yield f"{name}: fio's rate does not follow from its bytes and time. It stands as printed."
    requests = sum(stats["iops"] for stats in jobs)
    figures = [("bandwidth", "B/s", sum(map(_rate, jobs))), ("requests", "IOPS", requests)]
    if requests and all("lat_ns" in stats for stats in jobs):
        mean = sum(stats["lat_ns"]["mean"] * stats["iops"] for stats in jobs) / requests
        tails = [
            stats.get(latency, {}).get("percentile", {}).get("99.000000", 0)
            for stats in jobs
            for latency in ("lat_ns", "clat_ns")
        ]
        figures += [("latency", "s", mean / 1e9), ("latency_p99", "s", max(tails) / 1e9)]
    details: Any = {"device": "disk", "variant": group.variant, "size": group.size}
    facts = settings_as_facts(settings | {"host": group.host})
    for figure, unit, value in figures:
        if is_number(value, above=1e-100):
            yield Result(f"{name}/{figure}", unit, [value], facts=facts, **details)


def read(data: dict[str, Any], machine_results: MachineResults) -> Iterator[Finding]:
    groups: dict[_JobGroup, list[dict[str, Any]]] = {}
    settings: dict[_JobGroup, dict[str, str]] = {}
    for job in _list_jobs(data):
        name = f"disk/{job['jobname']}"
        if error := job.get("error") or job.get("first_error"):
            yield Problem(name, "failed", f"fio ended with error {error}", device="disk")
            continue
        # The sum over all clients carries the address of whichever came last.
        host = "" if job["jobname"] == "All clients" else str(job.get("hostname", ""))
        machine_results.add_host(host)
        options = data.get("global options", {}) | job.get("job options", {})
        for direction in _DIRECTIONS:
            if (stats := job.get(direction, {})).get("io_bytes") and _rate(stats):
                requests = _describe_requests(options, direction, stats)
                group = _JobGroup(job.get("groupid"), host, f"{name}/{direction}", *requests)
                groups.setdefault(group, []).append(stats)
                settings.setdefault(group, {}).update(
                    # A flag has an empty value.
                    (option, str(value) or "1")
                    for option, value in options.items()
                    if not (_NOT_SETTINGS.fullmatch(option) or option in _MIXED_SIZES)
                )
    for group, jobs in groups.items():
        yield from _sum_jobs(group, jobs, settings[group])
