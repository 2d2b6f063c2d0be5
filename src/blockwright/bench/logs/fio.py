"""fio's JSON."""

import re
from collections.abc import Iterator
from typing import Any

from blockwright.bench.result_json import is_number
from blockwright.bench.results import Finding, MachineResults, Problem, Result

TOOL = "fio"


def recognises(data: dict[str, Any]) -> bool:
    return "fio version" in data


def _request_bytes(text: str) -> int | None:
    """To fio, 4k is 4,096."""
    found = re.fullmatch(r"(\d{1,12})([kmg]?)b?", text.lower())
    return int(found[1]) << 10 * " kmg".index(found[2] or " ") if found else None


def _rate(side: dict[str, Any]) -> float:
    return float(side["bw_bytes"] if "bw_bytes" in side else side["bw"] * 1024)


def _side(name: str, sides: list[dict[str, Any]], size: int | None) -> Iterator[Finding]:
    """Jobs of one group and name ran side by side."""
    if any(abs(1e3 * s["io_bytes"] / max(s["runtime"], 1) / _rate(s) - 1) > 0.015 for s in sides):
        yield f"{name}: fio's rate does not follow from its bytes and time. It stands as printed."
    requests = sum(own["iops"] for own in sides)
    figures = [("bandwidth", "B/s", sum(map(_rate, sides))), ("requests", "IOPS", requests)]
    if requests and all("lat_ns" in own for own in sides):
        mean = sum(own["lat_ns"]["mean"] * own["iops"] for own in sides) / requests
        tails = [
            own.get(kind, {}).get("percentile", {}).get("99.000000", 0)
            for own in sides
            for kind in ("lat_ns", "clat_ns")
        ]
        figures += [("latency", "s", mean / 1e9), ("latency_p99", "s", max(tails) / 1e9)]
    for figure, unit, value in figures:
        if is_number(value, above=1e-100):
            yield Result(f"{name}/{figure}", unit, [value], device="disk", size=size)


def read(data: dict[str, Any], run: MachineResults) -> Iterator[Finding]:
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
    for (_, name, size), sides in groups.items():
        yield from _side(name, sides, size)
