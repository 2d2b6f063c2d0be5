"""fio's JSON."""

import re
from collections.abc import Iterator
from typing import Any

from blockwright.bench.result_json import is_number
from blockwright.bench.results import Finding, MachineResults, Problem, Result

TOOL = "fio"
MARK = re.compile(r'"(?:fio version|jobname)"')
JSON_KEY = "fio version"


def _request_bytes(text: str) -> int | None:
    """To fio, 4k is 4,096."""
    match = re.fullmatch(r"(\d{1,12})([kmg]?)b?", text.lower())
    return int(match[1]) << 10 * " kmg".index(match[2] or " ") if match else None


def _rate(stats: dict[str, Any]) -> float:
    return float(stats["bw_bytes"] if "bw_bytes" in stats else stats["bw"] * 1024)


def _sum_jobs(name: str, jobs: list[dict[str, Any]], size: int | None) -> Iterator[Finding]:
    """The statistics of one direction, from jobs of one group and name, which ran side by side."""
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
    for figure, unit, value in figures:
        if is_number(value, above=1e-100):
            yield Result(f"{name}/{figure}", unit, [value], device="disk", size=size)


def read(data: dict[str, Any], machine_results: MachineResults) -> Iterator[Finding]:
    groups: dict[tuple[Any, str, int | None], list[dict[str, Any]]] = {}
    for job in data["client_stats"] if "client_stats" in data else data["jobs"]:
        name = f"disk/{job['jobname']}"
        if job.get("error"):
            yield Problem(name, "failed", f"fio ended with error {job['error']}", device="disk")
            continue
        settings = data.get("global options", {}) | job.get("job options", {})
        size = _request_bytes(settings.get("bs", settings.get("blocksize", "4k")))
        for direction in ("read", "write", "trim"):
            if job.get(direction, {}).get("io_bytes") and _rate(job[direction]):
                key = job.get("groupid"), f"{name}/{direction}", size
                groups.setdefault(key, []).append(job[direction])
    for (_, name, size), jobs in groups.items():
        yield from _sum_jobs(name, jobs, size)
