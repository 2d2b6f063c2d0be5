"""The builds that multiply bfloat16 by dot products. `test_products.py` runs this CPU's."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from assembly import innermost_loops
from elf import undefined_symbols
from emulation import detect_emulated_host
from integer_builds import run_first_task_on_arm, with_feature
from layout_cases import normal
from references import assert_close

import blockwright as bw
from blockwright.cpu.catalog import KernelRequest
from blockwright.cpu.common.backend import NUMPY
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.dense.launch import DenseLaunch
from blockwright.cpu.sparse import launch
from blockwright.jit import compiler, kernel, listing, native_pool
from blockwright.jit.call import SCRATCH
from blockwright.jit.scalars import bf16

ZEN = replace(with_feature("avx512", "avx512bf16"), cpu="znver4")
BUILDS = {"vdpbf16ps": ZEN, "bfdot": with_feature("neon", "bf16")}


@pytest.mark.parametrize("instruction", BUILDS)
@pytest.mark.parametrize(
    "options",
    [
        {"kind": "forward"},
        {"kind": "forward", "block": (32, 32)},
        {"kind": "input-grad"},
        {"kind": "sampled"},
        {"kind": "gemm", "shape": (16, 999, 999, "NN")},
        {"kind": "gemm", "shape": (999, 35, 999, "NT")},
    ],
    ids=str,
)
def test_inner_loops_use_the_instruction_and_do_not_spill(instruction, options):
    build = BUILDS[instruction]
    product = KernelRequest(target=build, dtype="bfloat16", **options).kernel()
    assert undefined_symbols(compiler.to_object(kernel.generate(product, build), build)) == []
    busiest = max(innermost_loops(listing.assembly(product, build)), key=lambda loop: loop.fmas)
    assert sum(instruction in line for line in busiest.instructions) == busiest.fmas >= 16
    assert busiest.spills == 0


def test_intel_keeps_its_fmas():
    assert replace(ZEN, cpu="sapphirerapids").bfloat16_dot is None


@pytest.fixture
def arm(monkeypatch, tmp_path):
    """An emulated machine, and what runs a call that was prepared for it."""
    build, loaded = detect_emulated_host("max"), []
    monkeypatch.setattr("blockwright.cpu.common.launch.load", lambda k, _: loaded.append(k))

    def run(call, result):
        assert loaded[-1].spec.dots
        call = call.bind(scratch=np.full(call.scratch_bytes, 255, "B"))
        return run_first_task_on_arm(loaded[-1], call, result, build, "max", tmp_path)

    return Machine(build, native_pool.shared_pool(), 1), run


def narrow(*shape):
    return normal(*shape).astype(ml_dtypes.bfloat16)


@pytest.mark.parametrize("block", [(16, 1), (12, 6)], ids=str)
def test_the_sparse_products_on_arm(arm, block):
    (machine, run), layout = arm, bw.patterns.random((50, 71), block, 0.5, seed=0)
    x, dy, blocks = narrow(21, 71), narrow(21, 50), layout.pack(narrow(50, 71))
    values, weight = np.ascontiguousarray(blocks.mT), layout.unpack(blocks).astype(float)
    described = launch.SparseCall(layout, bf16, 21, 71, 50)
    operands = {"inputs": x, "values": values, "outputs": dy}
    operands |= dict.fromkeys(["bias", "gate", "scales", "residual"])

    def compute(product, name, dtype=x.dtype):
        result = np.zeros(operands[name].shape, dtype)
        return run(product.call.bind(**operands | {name: result}), result)

    a, b = x.astype(float), dy.astype(float)
    y = compute(launch.forward(described, None, machine), "outputs")
    assert_close(y, a @ weight.T, abs(a) @ abs(weight.T))
    dx = compute(launch.input_grad(described, machine), "inputs")
    assert_close(dx, b @ weight, abs(b) @ abs(weight))
    sampled = launch.sampled(described, machine, inputs_transposed=False, outputs_transposed=False)
    found = compute(sampled, "values", np.float32).mT
    assert_close(found, layout.pack(b.T @ a), layout.pack(abs(b.T) @ abs(a)))


@pytest.mark.parametrize("transposed", [False, True])
def test_the_dense_product_on_arm(arm, transposed):
    (machine, run), a, b = arm, narrow(37, 75), narrow(75, 19)
    a, b = (np.asfortranarray(x) if transposed else x for x in (a, b))
    c = np.zeros((37, 19), a.dtype)
    product = DenseLaunch(*map(NUMPY.view, (a, b, c)), machine)
    (call,) = product.bind(SCRATCH, *(x.T if transposed else x for x in (a, b)), c)
    a, b = a.astype(float), b.astype(float)
    assert_close(run(call, c), a @ b, abs(a) @ abs(b))
