"""What `bench model` runs in separate processes, to measure start-up and memory. No PyTorch."""

import subprocess
import sys
import time
from collections.abc import Mapping

import numpy as np

from blockwright.bench.processes import resident_bytes
from blockwright.runtime import load

_INPUTS = "dict.fromkeys(['input_ids', 'attention_mask'], numpy.ones((1, 16), 'int64'))"
OUR_SCRIPT = f"import sys, numpy, blockwright; blockwright.runtime.load(sys.argv[1])(**{_INPUTS})"
ONNX_RUNTIME_SCRIPT = (
    "import sys, numpy, onnxruntime; onnxruntime.disable_telemetry_events(); "
    f"onnxruntime.InferenceSession(sys.argv[1]).run(None, {_INPUTS})"
)


def time_first_result(script: str, file: str, environment: Mapping[str, str]) -> float:
    """From starting the process. Its exit is not counted."""
    command = [sys.executable, "-c", f"{script}; print(flush=True)", file]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout is not None
        process.stdout.readline()
        seconds = time.perf_counter() - start
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return seconds


def measure_peak_bytes(file: str, requests: int, longest: int) -> list[int]:
    """After a tenth of the requests, and after all. Their lengths are random."""
    program, peaks = load(file), []
    lengths = np.random.default_rng(0).integers(1, longest, requests, endpoint=True)
    for part in np.split(lengths, [requests // 10]):
        for length in part:
            program(*[np.ones((1, length), np.int64)] * 2)
        peaks.append(resident_bytes(peak=True))
    return peaks
