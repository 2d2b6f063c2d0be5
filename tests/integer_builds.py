"""The builds of the integer kernels, one for each way of multiplying bytes."""

import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from blockwright.jit import compiler, kernel, target
from blockwright.jit.call import encode_constant


def with_feature(isa, feature):
    base = target.BASELINES[isa]
    return replace(base, features=f"{base.features},+{feature}")


BUILDS = {
    "vnni": (with_feature("avx512", "avx512vnni"), "vpdpbusd.*zmm"),
    "avx-vnni": (with_feature("avx2", "avxvnni"), "vpdpbusd.*ymm"),
    "avx512": (target.BASELINES["avx512"], "vpmaddubsw.*zmm"),
    "avx2": (target.BASELINES["avx2"], "vpmaddubsw"),
    "dotprod": (with_feature("neon", "dotprod"), "sdot"),
    "neon": (target.BASELINES["neon"], "mla"),
    "generic": (target.BASELINES["generic"], "pmullw"),
}
RUNNABLE = ["host", "vnni", "avx-vnni", "avx512", "avx2", "generic"]


def build_that_runs_here(isa):
    feature = {"vnni": "avx512vnni", "avx-vnni": "avxvnni"}.get(isa)
    if feature and not target.host().has(feature):
        pytest.skip(f"this CPU has no {feature}")
    return (
        BUILDS[isa][0] if feature else target.host() if isa == "host" else target.for_this_cpu(isa)
    )


def run_first_task_on_arm(generator, call, y, build, cpu, tmp_path):
    """What the call writes to `y`."""
    words = list(map(encode_constant, call.arguments))
    arrays = [array for array in call.arguments if isinstance(array, np.ndarray) and array is not y]

    # The driver moves each array into its own memory, and corrects the word that points to it.
    data = np.int64([len(words), *words]).tobytes()
    for array in (*arrays, y):
        data += np.int64([words.index(array.ctypes.data), array.nbytes]).tobytes() + array.tobytes()
    (tmp_path / "k.o").write_bytes(
        compiler.to_object(kernel.generate(generator, build, "kernel"), build)
    )
    driver = Path(__file__).with_name("cpu") / "one_task.c"
    subprocess.run(["aarch64-linux-gnu-gcc", "-static", driver, "k.o"], cwd=tmp_path, check=True)
    done = subprocess.run(
        ["qemu-aarch64", "-cpu", cpu, tmp_path / "a.out"],
        input=data,
        capture_output=True,
        check=True,
    )
    return np.frombuffer(done.stdout, y.dtype).reshape(y.shape)
