"""The real builds for every instruction set, which need not run here to be read."""

import re

import pytest
from assembly import innermost_loops
from elf import undefined_symbols

from blockwright.cpu.catalog import KernelRequest
from blockwright.cpu.conv import launch
from blockwright.cpu.fused import adamw, lstm
from blockwright.cpu.sparse import tiles
from blockwright.cpu.sparse.arguments import SparseSpec
from blockwright.cpu.sparse.forward import Forward
from blockwright.cpu.sparse.input_grad import InputGrad
from blockwright.cpu.sparse.launch import forward_kernel
from blockwright.cpu.sparse.sampled import Sampled
from blockwright.jit import compiler, kernel, listing
from blockwright.jit.scalars import bf16, f16, f32, f64
from blockwright.jit.target import BASELINES


def kernels(target, blocks, activation=None):
    block = blocks.rows, blocks.cols
    return [
        forward_kernel(target, blocks, activation, 64),
        forward_kernel(target, blocks, activation, 1),
        InputGrad(blocks, tiles.input_grad_tile(target, blocks.real, 64)),
        Sampled(blocks, tiles.sampled_tile(target, blocks.real, block)),
    ]


@pytest.mark.parametrize("isa", ["avx512", "avx2", "neon"])
@pytest.mark.parametrize(
    "blocks",
    [
        SparseSpec(f32, 16, 1),
        SparseSpec(f32, 32, 32),
        SparseSpec(f32, 4, 4),
        SparseSpec(bf16, 16, 1),
    ],
    ids=lambda blocks: blocks.name,
)
def test_inner_loops_are_full_width_fmas_without_spills(isa, blocks):
    target = BASELINES[isa]
    register = {"avx512": "%zmm", "avx2": "%ymm", "neon": r"\.4s"}[isa]
    for code in kernels(target, blocks):
        loops = [loop for loop in innermost_loops(listing.assembly(code, target)) if loop.fmas]
        assert [loop.spills for loop in loops] == [0] * len(loops), code.name
        busiest = max(loops, key=lambda loop: loop.fmas)
        fmas = [line for line in busiest.instructions if re.match("vfmadd|fmla", line)]
        assert all(re.search(register, line) for line in fmas), code.name
        if isinstance(code, Forward):
            assert len(fmas) >= code.tile.height * code.tile.vectors


@pytest.mark.parametrize("isa", BASELINES)
@pytest.mark.parametrize(
    ("blocks", "activation"),
    [
        (SparseSpec(bf16, 16, 1, gated=True, ragged_outs=True), "gelu"),
        (SparseSpec(f16, 2, 3, row_major=True, ragged_ins=True), "silu"),
        (SparseSpec(f64, 12, 5, ragged_outs=True, ragged_ins=True), "gelu_tanh"),
    ],
    ids=["bf16", "f16", "f64"],
)
def test_objects_call_no_library(isa, blocks, activation):
    target = BASELINES[isa]
    for code in kernels(target, blocks, activation):
        assert undefined_symbols(compiler.to_object(kernel.generate(code, target), target)) == []


@pytest.mark.parametrize("isa", BASELINES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "shape",
    [(16, 999, 999, "NN"), (999, 35, 999, "NT"), (1, 999, 999, "NN"), (1, 999, 999, "NT")],
    ids=str,
)
def test_dense_kernels_neither_spill_nor_call_a_library(isa, dtype, shape):
    target = BASELINES[isa]
    code = KernelRequest("gemm", target, dtype, shape=shape).kernel()
    assert undefined_symbols(compiler.to_object(kernel.generate(code, target), target)) == []
    if isa != "generic":
        assert listing.busiest_loop(listing.assembly(code, target)).spills == 0


def test_a_tile_that_exceeds_the_registers_is_refused():
    tile = tiles.BatchTile(columns=8, vectors=2, lanes=8, unroll=4)
    with pytest.raises(ValueError, match=r"exceeds the registers: it keeps 19 .* has 16"):
        kernel.generate(InputGrad(SparseSpec(f32, 16, 1), tile), BASELINES["avx2"])


@pytest.mark.parametrize("isa", BASELINES)
def test_the_training_kernels_neither_spill_nor_call_a_library(isa):
    target = BASELINES[isa]
    planes = [
        launch.kernel_for(kind, target, f32, 16, 9)
        for kind in ("forward", "input_grad", "weight_grad")
    ]
    for code in (*planes, lstm.Gates(f16), lstm.GatesGrad(bf16), adamw.AdamWStep(f16, bf16, True)):
        assert undefined_symbols(compiler.to_object(kernel.generate(code, target), target)) == []
    for code in planes if isa != "generic" else ():
        loops = innermost_loops(listing.assembly(code, target))
        assert [own.spills for own in loops if own.fmas] == [0] * sum(own.fmas > 0 for own in loops)
        assert max(own.fmas for own in loops) >= code.tile.channels * code.tile.vectors
