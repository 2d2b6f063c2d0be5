import re

import numpy as np
import pytest
from assembly import innermost_loops
from elf import undefined_symbols
from emulation import detect_emulated_host
from guards import guarded, poisoned
from integer_builds import BUILDS, RUNNABLE, build_that_runs_here, run_first_task_on_arm
from layout_cases import normal
from references import ACTIVATIONS
from scipy.linalg import hadamard

import blockwright as bw
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.integer import launch, quantising, tiles
from blockwright.cpu.integer.product import IntegerForward
from blockwright.cpu.sparse.arguments import SparseSpec
from blockwright.cpu.sparse.launch import SparseCall
from blockwright.jit import compiler, kernel, listing, native_pool
from blockwright.jit.scalars import f32, q8, u8
from blockwright.weights.table import formats_for


class IntegerCase:
    def __init__(
        self, rows, outs, ins, block, density, activation=None, is_smoothed=False, rotation=0
    ):
        self.rotation = rotation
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
        self.sums = formats_for("int8")["int8"].sum_outputs(self.values, layout)

    def in_nibbles(self):
        row, blocks = formats_for("int8")["int4"], self.layout.pack(self.weight).mT
        chosen, layout, self.values, _ = row.store(blocks, len(self.weight), self.layout)
        assert chosen is row
        levels = row.unpack(self.values, np.ones(len(self.weight)), layout, float)
        self.weight, self.sums = layout.unpack(levels.mT), row.sum_outputs(self.values, layout)
        self.call = self.call._replace(layout=layout, storage=u8)
        return self

    def check(self, found):
        x = quantising.reference(self.x, self.factors, self.rotation)
        exact = self.x if self.factors is None else self.x * self.factors
        if size := self.rotation:
            exact = (exact.reshape(-1, size) @ hadamard(size, float)).reshape(exact.shape)
        assert (abs(x - exact) <= np.ptp(np.pad(exact, ((0, 0), (0, 1))), 1)[:, None] / 505).all()
        weight = self.weight * self.scales[:, None]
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
CASES.append((7, 40, 192, (32, 64), 1.0, None, True, 64))
INT4_CASES = [
    (21, 70, 203, (16, 4), 0.4, "relu"),
    (1, 150, 96, (32, 96), 1.0, None, False, 32),
    (4, 40, 250, (16, 16), 0.3, None),
]


def make_case(sizes):
    return IntegerCase(*sizes).in_nibbles() if sizes in INT4_CASES else IntegerCase(*sizes)


@pytest.mark.parametrize("isa", RUNNABLE)
@pytest.mark.parametrize("sizes", CASES + INT4_CASES, ids=str)
def test_sums_are_exact_and_stay_inside_their_operands(isa, sizes):
    case, build = make_case(sizes), build_that_runs_here(isa)
    if build.dot_product == "portable" and not build.has("fma") and not case.rotation:
        # Without FMA a product is rounded twice, so keep the inputs away from ties.
        case.x = quantising.reference(case.x, case.factors).astype("f")
        case.x /= 1 if case.factors is None else case.factors
    for threads, at_end in ((1, True), (3, False), (2, True)):
        machine = Machine(build, native_pool.shared_pool(), threads)
        x, values, bias, scales, residual, sums = (
            guarded(array, at_end=at_end)
            for array in (case.x, case.values, case.bias, case.scales, case.residual, case.sums)
        )
        y = poisoned(case.residual.shape, "f", at_end=at_end)
        factors = None if case.factors is None else guarded(case.factors, at_end=at_end)
        call = launch.forward(
            case.call,
            case.activation,
            machine,
            sums,
            launch.IntegerInputs(factors=factors, rotation=case.rotation),
        )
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
@pytest.mark.parametrize("sizes", CASES[:4] + INT4_CASES[:2], ids=str)
def test_neon_under_emulation(cpu, sizes, tmp_path, monkeypatch):
    case, build, pool = make_case(sizes), detect_emulated_host(cpu), native_pool.shared_pool()
    loaded = []
    monkeypatch.setattr("blockwright.cpu.common.launch.load", lambda k, _: loaded.append(k))
    sums, inputs = case.sums, launch.IntegerInputs(factors=case.factors, rotation=case.rotation)
    call = launch.forward(case.call, case.activation, Machine(build, pool, 1), sums, inputs)
    y, scratch = np.zeros_like(case.residual), np.zeros(call.scratch_bytes, "B")
    values = np.ascontiguousarray(case.values)
    call = call.bind(scratch=scratch, inputs=case.x, values=values, outputs=y, gate=None)
    call = call.bind(bias=case.bias, scales=case.scales, residual=case.residual)
    case.check(run_first_task_on_arm(loaded[0], call, y, build, cpu, tmp_path))
