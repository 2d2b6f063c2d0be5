"""C programs that link the kernels: on this CPU, and on AArch64 under emulation."""

import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from layout_cases import normal
from references import ACTIVATIONS, assert_close

import blockwright as bw

STRICT = "-O1", "-Wall", "-Wextra", "-Werror", "-pedantic"
PLATFORMS = {
    "host": (["gcc", "-std=c99"], []),
    "neon": (
        ["aarch64-linux-gnu-gcc", "-std=c99", "-static"],
        ["qemu-aarch64", "-cpu", "cortex-a53"],
    ),
}
DTYPES = {
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float64": float,
    "int8": np.int8,
}


@pytest.fixture(params=PLATFORMS)
def build(request, command, tmp_path):
    """Compiles a kernel and its driver. The result runs them on sizes and arrays."""
    compiler, emulator = PLATFORMS[request.param]
    for tool in (compiler[0], *emulator[:1]):
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed; .ci/run shows the packages")

    def compile_kernel(kind, options, *defines, schedule=""):
        (tmp_path / "s.toml").write_text(schedule)
        options = *options.split(), "--schedule", tmp_path / "s.toml", "--target", request.param
        assert command("compile", kind, *options, "-o", tmp_path / "product")[0] == 0
        driver = Path(__file__).with_name("driver.c")
        arguments = [f"-D{define}" for define in (kind.upper(), *defines)]
        subprocess.run(
            [*compiler, *STRICT, *arguments, "-I.", driver, "product.o"], cwd=tmp_path, check=True
        )

        def run(sizes, *arrays):
            data = b"".join(np.int64(a.nbytes).tobytes() + a.tobytes() for a in arrays)
            done = subprocess.run(
                [*emulator, tmp_path / "a.out", *map(str, sizes)], input=data, capture_output=True
            )
            if done.returncode == 3:
                return None
            assert done.returncode == 0, done
            return np.frombuffer(done.stdout, arrays[-1].dtype).reshape(arrays[-1].shape)

        return run

    return compile_kernel


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "hint", "schedule"),
    [
        ("float32", "16x999x999:NN", ""),
        ("float32", "16x999x999:NT", "height = 3\nvectors = 3\nunroll = 8\ncopies = true"),
        ("float32", "999x999x999:TN", ""),
        ("float16", "999x35x999:NT", ""),
        ("bfloat16", "16x999x999:TT", ""),
        ("float64", "999x999x999:NN", ""),
        ("float32", "1x999x999:NN", "streams = 3"),
        ("float16", "1x999x999:NT", ""),
    ],
)
def test_dense(build, dtype, hint, schedule):
    run = build("gemm", f"--dtype {dtype} --shape {hint}", schedule=schedule)
    one_row, op = hint.startswith("1x"), hint[-2:]
    for m, n, k, parts in [(19, 203, 67, 1), (131, 37, 1100, 3), (5, 5, 0, 2), (1, 1, 1, 1)]:
        m = 1 if one_row else m
        a, b, c = (
            normal(*s, seed=i).astype(DTYPES[dtype]) for i, s in enumerate([(m, k), (k, n), (m, n)])
        )
        stored = [x if turn == "N" else x.T for x, turn in zip((a, b), op, strict=True)]
        result = run((m, n, k, stored[0].shape[1], stored[1].shape[1], parts), *stored, c)
        a, b, c = (x.astype(float) for x in (a, b, c))
        assert_close(result, 2 * a @ b - c, 2 * abs(a) @ abs(b) + abs(c))
    ones = np.ones((2, 2), DTYPES[dtype])
    assert run((2, 2, 2, 1, 2, 1), ones, ones, ones) is None
    assert (run((2, 2, 2, 2, 2, 1), ones, ones, ones) is None) == one_row


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block", "rows", "dtype", "storage", "activation", "schedule"),
    [
        ((16, 1), 64, "float32", None, "gelu", ""),
        ((32, 32), 64, "float32", None, None, "heights = [1, 3]\nvectors = 3\nunroll = 5"),
        ((16, 1), 64, "float32", None, None, "heights = [2, 5]"),
        ((16, 1), 1, "float32", "int8", "relu", "ways = 3"),
        ((16, 4), 64, "float32", "int8", None, ""),
        ((16, 1), 64, "float32", "float16", "silu", ""),
        ((2, 3), 64, "bfloat16", None, "gelu_tanh", ""),
    ],
)
def test_sparse(build, block, rows, dtype, storage, activation, schedule):
    options = "--block {}x{} --rows {} --dtype {}".format(*block, rows, dtype)
    options += f" --storage {storage}" * bool(storage) + f" --activation {activation}" * bool(
        activation
    )
    run = build("forward", options, *["SCALES"] * (storage == "int8"), schedule=schedule)
    for rows, outs, ins, parts in [(61, 301, 99, 1), (3, 600, 1500, 3), (2, 5, 0, 1)]:
        layout = bw.patterns.random((outs, ins), block, 0.4, seed=0)
        values = layout.pack(np.rint(9 * normal(outs, ins))).astype(DTYPES[storage or dtype])
        x, bias = (
            normal(rows, ins, seed=1).astype(DTYPES[dtype]),
            normal(outs, seed=2).astype(DTYPES[dtype]),
        )
        scales = np.linspace(0.5, 2, outs, dtype="f") if storage == "int8" else np.ones(outs, "f")
        y = np.full((rows, outs), np.nan, x.dtype)
        sizes, others = (rows, outs, ins, layout.nnz, parts), (values.mT, scales, bias, y)
        result = run(sizes, x, layout.row_starts, layout.block_cols, *others)
        if layout.nnz:
            assert run(sizes, x, layout.row_starts, layout.block_cols + 1, *others) is None
        weight, x, bias = (
            layout.unpack(values.astype(float)) * scales[:, None],
            x.astype(float),
            bias.astype(float),
        )
        assert_close(
            result, ACTIVATIONS[activation](x @ weight.T + bias), abs(x) @ abs(weight).T + abs(bias)
        )


@pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")
def test_two_headers_compile_together_as_cpp(command, tmp_path):
    for kind in ("gemm", "forward"):
        command("compile", kind, "-o", tmp_path / f"{kind}.o")
    (tmp_path / "both.cpp").write_text(
        '#include "gemm.h"\n#include "forward.h"\n'
        "alignas(64) static char scratch[GEMM_SCRATCH_BYTES];\n"
        "int main() { float a = 2, b = 3, c;\n"
        "gemm(1, 1, 1, 1, &a, 1, &b, 1, 0, &c, 1, scratch, 0, 1);"
        " return int(c); }\n"
    )
    subprocess.run(["g++", *STRICT, "both.cpp", "gemm.o", "forward.o"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"]).returncode == 6
