"""Our FMA peak and triad beside likwid-bench's, in turns. It needs Debian's likwid, on x86."""

import os
import re
import statistics
import subprocess

from blockwright.bench.machine.cpu import size_beyond_caches
from blockwright.core import timing
from blockwright.core.units import format_quantity
from blockwright.cpu.common.backend import this_machine
from blockwright.cpu.probes.memory import StreamArrays
from blockwright.cpu.probes.peaks import PeakProbe
from blockwright.tuning import background

ROUNDS = 9
TURN_SECONDS = 0.5
# NumPy asks for huge pages, so likwid-bench gets them too.
HUGE_PAGES = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def likwid(test, size, threads, label, iterations=None):
    """Its rate, and the iterations that last about a turn."""
    length = ["-i", str(iterations)] if iterations else []
    command = ["likwid-bench", "-t", test, "-W", f"N:{size}B:{threads}", *length]
    text = subprocess.run(
        command, env=HUGE_PAGES, capture_output=True, text=True, check=True
    ).stdout
    rate, seconds, done = (
        float(re.search(rf"^{name}:\s+(\S+)", text, re.MULTILINE)[1])
        for name in (label, "Time", "Iterations per thread")
    )
    return 1e6 * rate, max(round(done * TURN_SECONDS / seconds), 1)


def cases(machine):
    isa, size = "avx512" if machine.target.has("avx512f") else "avx", size_beyond_caches()
    peak, arrays = PeakProbe(machine), StreamArrays(machine, size)
    yield "FMA peak", peak, peak.flops, [f"peakflops_sp_{isa}_fma"], 16_000 * machine.threads
    moved = arrays.bytes_moved("triad")
    yield (
        "Triad",
        arrays.probe("triad"),
        moved,
        [f"stream_{width}_fma" for width in (isa, "sse")],
        3 * size,
    )
    streaming = arrays.probe("triad", bypasses_caches=True)
    yield (
        "Triad, streaming stores",
        streaming,
        moved,
        [f"stream_mem_{width}" for width in (isa, "sse")],
        3 * size,
    )


def main():
    background.finish()
    for threads in sorted({1, this_machine().threads}):
        for name, probe, work, tests, size in cases(this_machine(threads)):
            label, unit = ("MFlops/s", "FLOP/s") if "peak" in name else ("MByte/s", "B/s")
            # Like ours, it gets the better of the widest vectors and the narrowest.
            (_, iterations), test = max(
                (likwid(test, size, threads, label), test) for test in tests
            )
            ours, theirs = [], []
            for _ in range(ROUNDS):
                # The mean, as likwid-bench gives.
                ours.append(work / statistics.mean(timing.sample(probe, TURN_SECONDS)))
                theirs.append(likwid(test, size, threads, label, iterations)[0])
            ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
            rates = (format_quantity(statistics.median(series), unit) for series in (ours, theirs))
            print("{}, {} threads: {} against {}".format(name, threads, *rates), f"({ratio:.2f}x)")


if __name__ == "__main__":
    main()
