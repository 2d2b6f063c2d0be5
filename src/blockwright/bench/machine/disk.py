"""A file system's speed, from fio, on a new file in the job's scratch folder."""

import shutil
import subprocess
from collections.abc import Iterator

from blockwright.bench.job import BenchmarkJob
from blockwright.bench.logs import fio
from blockwright.bench.logs.log_text import Log
from blockwright.bench.results import Finding, MachineResults, Problem
from blockwright.core.units import format_bytes

_SPARE_BYTES = 2**28
_FILLING = "write", 1 << 20
_LARGEST_SECTOR = 4096


def _run_fio(job: BenchmarkJob, pattern: str, block: int) -> subprocess.CompletedProcess[str]:
    # Relative names, since fio takes a colon in a path for a separator.
    several = {"filename_format": "data.$jobnum", "numjobs": job["jobs"], "group_reporting": 1}
    options = {
        "name": "random" if pattern.startswith("rand") else "sequential",
        **(several if job["jobs"] > 1 else {"filename": "data"}),
        "size": job["size"],
        "rw": pattern,
        "bs": block,
        "direct": 1,
        "ioengine": job["engine"],
        "iodepth": job["depth"],
        "end_fsync": 1,
        "output-format": "json",
    }
    # The first write fills the files, however long that takes, so that what is read is there.
    limit = [f"--runtime={job['seconds'] * 1e3:.0f}ms", *["--time_based"] * job["time_based"]]
    limit = [] if (pattern, block) == _FILLING else limit
    # Its jobs are threads, since as processes they would leave our process group.
    command = ["fio", "--thread", *limit, *(f"--{key}={value}" for key, value in options.items())]
    return subprocess.run(command, cwd=job.scratch, capture_output=True, text=True, check=False)


def run(job: BenchmarkJob) -> Iterator[Finding]:
    def skip(reason: str, remedy: str) -> Problem:
        return Problem("disk", "skipped", reason, remedy, "disk")

    if shutil.which("fio") is None:
        yield skip("fio is not installed", "install it, as with apt install fio")
        return
    free, needed = shutil.disk_usage(job.scratch).free, job["size"] * job["jobs"] + _SPARE_BYTES
    if free < needed:
        reason = (
            f"{job['path']} has {format_bytes(free)} free, and {format_bytes(needed)} is needed"
        )
        yield skip(reason, "choose another --path, or a smaller size in a TOML file")
        return
    for pattern, block in dict.fromkeys([_FILLING, *map(tuple, job["patterns"])]):
        fio_run = _run_fio(job, pattern, block)
        if block < _LARGEST_SECTOR and "Invalid argument" in fio_run.stderr:
            reason = f"this disk takes no direct requests as small as {block} bytes"
            yield Problem("disk/small", "skipped", reason, "choose larger ones", "disk")
            continue
        if fio_run.returncode and "direct=1" in fio_run.stderr + fio_run.stdout:
            reason = f"{job['path']} has no direct I/O, so only its cache could be timed"
            yield skip(reason, "choose a --path on a disk")
            return
        log = Log("fio's output", fio_run.stdout)
        reports = [] if fio_run.returncode else log.find_json_objects()
        if not reports:
            reason = (fio_run.stderr + fio_run.stdout).strip().partition("\n")[0]
            yield Problem("disk", "failed", reason or "fio gave no report", device="disk")
            return
        yield from fio.read(reports[0][1], MachineResults())
