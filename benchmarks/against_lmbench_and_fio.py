"""Our pointer chase beside lmbench's `lat_mem_rd`, and `bench disk` beside fio alone, in turns.

python benchmarks/against_lmbench_and_fio.py --lat-mem-rd PROGRAM --path FOLDER
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from blockwright.bench import result_files
from blockwright.bench.machine import topology
from blockwright.core.units import format_bytes, format_quantity

ROUNDS = 5
SIZES = 2**14, 2**19, 2**23, 2**28
FILE_BYTES, DISK_SECONDS = 2**28, 2
PATTERNS = ("read", 2**20), ("randread", 4096), ("randwrite", 4096)
# NumPy asks for huge pages, so lmbench gets them too. ENOUGH is its least time, in microseconds.
LMBENCH = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "ENOUGH": "10000"}


def run_ours(settings, folder):
    (file := Path(folder, "settings.toml")).write_text(settings)
    command = [sys.executable, "-m", "blockwright", "bench", file, "-o", file.with_suffix(".json")]
    subprocess.run(command, capture_output=True, check=True)
    return result_files.read(file.with_suffix(".json")).results


def chase_ours(folder):
    settings = f"[latency]\nprocesses = 1\nrounds = 9\nsizes = {list(SIZES)}\nnuma_size = 4096"
    return {r.size: r.value for r in run_ours(settings, folder) if r.name == "latency/chase"}


def chase_theirs(program):
    """With -t it goes from page to page in a random order, which no prefetcher follows."""
    command = [program, "-t", "-N", "1", str(max(SIZES) >> 20), "64"]
    with topology.pin_to(topology.cpus()[0]):
        text = subprocess.run(command, env=LMBENCH, capture_output=True, text=True, check=True)
    rows = [line.split() for line in text.stderr.splitlines() if line[:1].isdigit()]
    return {round(float(megabytes) * 2**10) * 2**10: float(ns) * 1e-9 for megabytes, ns in rows}


def disk_ours(folder):
    settings = f"[disk]\nprocesses = 1\nsize = {FILE_BYTES}\nseconds = {DISK_SECONDS}\n"
    results = run_ours(settings + f"path = {json.dumps(folder)}", folder)
    found = {r.name: r.value for r in results}
    kinds = "sequential/read", "random/read", "random/write"
    return {
        case: found[f"disk/{kind}/bandwidth"] for case, kind in zip(PATTERNS, kinds, strict=True)
    }


def disk_theirs(folder):
    def run(way, block, *limit):
        options = f"--rw={way} --bs={block} --size={FILE_BYTES} --direct=1 --iodepth=32"
        command = ["fio", "--name=alone", "--ioengine=libaio", "--output-format=json", *limit]
        text = subprocess.check_output(command + options.split(), cwd=folder)
        return json.loads(text)["jobs"][0][way.removeprefix("rand")]["bw_bytes"]

    run("write", 2**20, "--end_fsync=1")
    found = {case: run(*case, f"--runtime={DISK_SECONDS}", "--time_based") for case in PATTERNS}
    Path(folder, "alone.0.0").unlink()
    return found


def compare(measure_ours, measure_theirs, titles, unit):
    rounds = [(measure_ours(), measure_theirs()) for _ in range(ROUNDS)]
    for case, title in titles.items():
        pairs = [(ours[case], theirs[case]) for ours, theirs in rounds]
        ratio = statistics.median(ours / theirs for ours, theirs in pairs)
        sides = (
            format_quantity(statistics.median(side), unit) for side in zip(*pairs, strict=True)
        )
        print("{}: {} against {}".format(title, *sides), f"({ratio:.2f}x)", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lat-mem-rd", help="it is in Debian's lmbench, under /usr/lib/lmbench")
    parser.add_argument("--path", help="a folder on the disk")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.path) as folder:
        if program := options.lat_mem_rd:
            titles = {size: f"Chase in {format_bytes(size, binary=True)}" for size in SIZES}
            compare(lambda: chase_ours(folder), lambda: chase_theirs(program), titles, "s")
        if options.path:
            titles = {case: "Disk, {} of {} bytes".format(*case) for case in PATTERNS}
            compare(lambda: disk_ours(folder), lambda: disk_theirs(folder), titles, "B/s")


if __name__ == "__main__":
    main()
