"""A text model's C library against its Python program, on the same token ids.

    python benchmarks/c_library.py model.bwx --shape 1x128 --shape 8x64

It needs gcc. Each shape is timed full, and with a third of its tokens real. The library is called
through ctypes, so that the two can take turns.
"""

import argparse
import ctypes
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import blockwright as bw
from blockwright.core.timing import medians
from blockwright.jit import target
from blockwright.serving.c_library.writing import write_library

EXPORTS = """#include "{0}.h"
void *make(const char *path) {{
    {0}_weights *weights;
    {0}_context *context;
    return {0}_open(path, &weights) || {0}_create_context(weights, {1}, &context) ? NULL : context;
}}
void *run = (void *){0}_run;
"""


def time_process(*command):
    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def compare(program, run, rows, length, real):
    mask = np.tile(np.arange(length) < real, (rows, 1)).astype(np.int64)
    given = {"input_ids": mask * np.random.default_rng(0).integers(999, 9999, mask.shape)}
    inputs = [(given | {"attention_mask": mask}).get(name, 0 * mask) for name in program.inputs]
    wanted = list(program(*inputs).values())
    found = list(map(np.zeros_like, wanted))
    ours = partial(run, rows, length, *(array.ctypes.data for array in inputs + found))
    assert ours() == 0
    is_same = all(a.tobytes() == b.tobytes() for a, b in zip(found, wanted, strict=True))
    seconds = medians({"C": ours, "Python": partial(program, *inputs)}, rounds=9, pause=0.01)
    ratio, bits = seconds["Python"] / seconds["C"], "the same" if is_same else "OTHER"
    print(f"{rows}x{length}, {real} real: {seconds['C'] * 1e3:.2f} ms, {ratio:.2f}x, {bits} bits")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--shape", action="append", required=True)
    options = parser.parse_args()
    program, file = bw.runtime.load(options.file), str(options.file)
    with tempfile.TemporaryDirectory() as scratch:
        folder, threads = Path(scratch), program.threads
        code, _, example = write_library(
            options.file, options.shape, folder, target.current(), threads
        )
        (folder / "exports.c").write_text(EXPORTS.format(code.stem, threads))
        for source in ([example], ["exports.c", "-shared", "-fPIC", "-o", "model.so"]):
            subprocess.run(["gcc", "-O2", *source, code, "-lm", "-pthread"], cwd=folder, check=True)
        first = statistics.median(time_process(folder / "a.out", file) for _ in range(9))
        print(f"A process that gives one result takes {first * 1e3:.0f} ms")
        library = ctypes.CDLL(str(folder / "model.so"))
        library.make.restype = ctypes.c_void_p
        words = [ctypes.c_int64] * (3 + len(program.inputs) + len(program.outputs))
        run = ctypes.CFUNCTYPE(ctypes.c_int, *words)(ctypes.c_void_p.in_dll(library, "run").value)
        run = partial(run, library.make(file.encode()))
        for rows, length in (map(int, shape.split("x")) for shape in options.shape):
            for real in (length, length // 3):
                compare(program, run, rows, length, real)


if __name__ == "__main__":
    main()
