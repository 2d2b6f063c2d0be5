import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from assembly import innermost_loops
from elf import undefined_symbols
from emulation import detect_emulated_host
from guards import guarded, poisoned
from layout_cases import normal
from references import ACTIVATIONS

import blockwright as bw
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.integer import launch, quantising, tiles
from blockwright.cpu.integer.product import IntegerForward
from blockwright.cpu.sparse.arguments import SparseSpec
from blockwright.cpu.sparse.launch import SparseCall
from blockwright.jit import compiler, kernel, listing, native_pool, target
from blockwright.jit.call import encode_constant
from blockwright.jit.scalars import f32, q8
from blockwright.weights.table import formats_for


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


class IntegerCase:
    def __init__(self, rows, outs, ins, block, density, activation=None, is_smoothed=False):
        self.layout = layout = bw.patterns.random((outs, ins), block, density, seed=0)
        weight = np.random.default_rng(0).integers(-127, 128, (outs, ins))
        weight[0], weight[1] = 127, -127
        blocks = layout.pack(weight.astype(np.int8))
        self.weight = layout.unpack(blocks).astype(float)
        self.values = formats_for("int8")["int8"].to_words(blocks.mT)
        self.x = normal(rows, ins).astype("f") * np.geomspace(0.01, 30, rows, dtype="f")[:, None]
        # The largest bytes, beside the largest weights, would saturate a 16-bit sum.
        self.x[0], self.x[1:2], self.x[2:3] = 3, -3, 0
        self.scales = np.linspace(1e-3, 2e-3, outs, dtype="f")
        self.bias, self.residual = normal(outs).astype("f"), normal(rows, outs).astype("f")
        self.call = SparseCall(layout, f32, rows, ins, outs, storage=q8, residual=True)
        self.activation = activation
        self.factors = np.geomspace(0.01, 3, ins, dtype="f") if is_smoothed else None

    def check(self, found):
        x, weight = quantising.reference(self.x, self.factors), self.weight * self.scales[:, None]
        exact = self.x if self.factors is None else self.x * self.factors
        assert (abs(x - exact) <= np.ptp(np.pad(exact, ((0, 0), (0, 1))), 1)[:, None] / 505).all()
        wanted = ACTIVATIONS[self.activation](x @ weight.T + self.bias + self.residual)
        error = abs(found - wanted) / (1 + abs(x @ weight.T) + abs(wanted))
        assert error.max() < (1e-4 if self.activation == "gelu" else 2e-6)


CASES = [
    (37, 300, 203, (16, 4), 0.4, "gelu"),
    (150, 70, 1000, (32, 8), 1.0, None),
    (21, 50, 203, (16, 4), 0.5, None, True),
    (1, 515, 64, (16, 4), 0.3, None),
    (3, 17, 1, (16, 4), 1.0, "relu"),
    (9, 40, 40, (16, 4), 0.0, "gelu"),
]


@pytest.mark.parametrize("isa", ["host", "vnni", "avx-vnni", "avx512", "avx2", "generic"])
@pytest.mark.parametrize("sizes", CASES, ids=str)
def test_sums_are_exact_and_stay_inside_their_operands(isa, sizes):
    feature = {"vnni": "avx512vnni", "avx-vnni": "avxvnni"}.get(isa)
    if feature and not target.host().has(feature):
        pytest.skip(f"this CPU has no {feature}")
    special = {"host": target.host(), **{name: BUILDS[name][0] for name in ("vnni", "avx-vnni")}}
    case, build = IntegerCase(*sizes), special.get(isa) or target.for_this_cpu(isa)
    if build.dot_product == "portable" and not build.has("fma"):
        # Without FMA a product is rounded twice, so keep the inputs away from ties.
        case.x = quantising.reference(case.x, case.factors).astype("f")
        case.x /= 1 if case.factors is None else case.factors
    for threads, at_end in ((1, True), (3, False), (2, True)):
        machine = Machine(build, native_pool.shared_pool(), threads)
        sums = launch.weight_sums(case.values, case.layout)
        x, values, bias, scales, residual, sums = (
            guarded(array, at_end=at_end)
            for array in (case.x, case.values, case.bias, case.scales, case.residual, sums)
        )
        y = poisoned(case.residual.shape, "f", at_end=at_end)
        factors = None if case.factors is None else guarded(case.factors, at_end=at_end)
        call = launch.forward(case.call, case.activation, machine, sums, factors)
        scratch = poisoned(call.scratch_bytes, "B", at_end=at_end)
        call = call.bind(scratch=scratch, inputs=x, values=values, outputs=y, gate=None)
        machine.pool.run(call.bind(bias=bias, scales=scales, residual=residual).packer()())
        case.check(y)


@pytest.mark.parametrize("name", BUILDS)
@pytest.mark.parametrize("strip", [16, 32])
def test_each_build_uses_its_instruction_and_does_not_spill(name, strip):
    build, instruction = BUILDS[name]
    blocks = SparseSpec(f32, strip, 4, ragged_outs=True, storage=q8)
    product = IntegerForward(blocks, "gelu", tiles.tile(build, strip, 64))
    assert undefined_symbols(compiler.to_object(kernel.generate(product, build), build)) == []
    loops = innermost_loops(listing.assembly(product, build))
    loops = [
        loop for loop in loops if any(re.search(instruction, line) for line in loop.instructions)
    ]
    assert loops
    assert build.dot_product == "portable" or not any(loop.spills for loop in loops)


@pytest.mark.parametrize("cpu", ["neoverse-n1", "cortex-a53"])
@pytest.mark.parametrize("sizes", CASES[:4], ids=str)
def test_neon_under_emulation(cpu, sizes, tmp_path, monkeypatch):
    case, build, pool = IntegerCase(*sizes), detect_emulated_host(cpu), native_pool.shared_pool()
    loaded = []
    monkeypatch.setattr("blockwright.cpu.common.launch.load", lambda k, _: loaded.append(k))
    sums = launch.weight_sums(case.values, case.layout)
    call = launch.forward(case.call, case.activation, Machine(build, pool, 1), sums, case.factors)
    y, scratch = np.zeros_like(case.residual), np.zeros(call.scratch_bytes, "B")
    values = np.ascontiguousarray(case.values)
    call = call.bind(scratch=scratch, inputs=case.x, values=values, outputs=y, gate=None)
    call = call.bind(bias=case.bias, scales=case.scales, residual=case.residual)
    words = list(map(encode_constant, call.arguments))
    arrays = [array for array in call.arguments if isinstance(array, np.ndarray) and array is not y]

    # The driver moves each array into its own memory, and corrects the word that points to it.
    data = np.int64([len(words), *words]).tobytes()
    for array in (*arrays, y):
        data += np.int64([words.index(array.ctypes.data), array.nbytes]).tobytes() + array.tobytes()
    (tmp_path / "k.o").write_bytes(
        compiler.to_object(kernel.generate(loaded[0], build, "kernel"), build)
    )
    driver = Path(__file__).with_name("one_task.c")
    subprocess.run(["aarch64-linux-gnu-gcc", "-static", driver, "k.o"], cwd=tmp_path, check=True)
    done = subprocess.run(
        ["qemu-aarch64", "-cpu", cpu, tmp_path / "a.out"],
        input=data,
        capture_output=True,
        check=True,
    )
    case.check(np.frombuffer(done.stdout, "f").reshape(y.shape))
