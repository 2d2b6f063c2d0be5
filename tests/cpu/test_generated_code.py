"""The real builds for every instruction set, which need not run here to be read."""

import re

import pytest
from assembly import innermost_loops
from elf import undefined_symbols

from blockwright.cpu.catalog import KernelRequest
from blockwright.cpu.conv import launch
from blockwright.cpu.conv.sparse import PlanesSpec
from blockwright.cpu.fused import adamw, lstm
from blockwright.cpu.sparse import tiles
from blockwright.cpu.sparse.arguments import SparseSpec
from blockwright.cpu.sparse.forward import SparseForward
from blockwright.cpu.sparse.input_grad import SparseInputGrad
from blockwright.cpu.sparse.launch import forward_kernel
from blockwright.cpu.sparse.sampled import Sampled
from blockwright.jit import compiler, listing
from blockwright.jit.kernel import generate
from blockwright.jit.scalars import bf16, f16, f32, f64
from blockwright.jit.target import BASELINES


def kernels(target, spec, activation=None):
    block = spec.rows, spec.cols
    return [
        forward_kernel(target, spec, activation, 64),
        forward_kernel(target, spec, activation, 1),
        SparseInputGrad(spec, tiles.input_grad_tile(target, spec.real, 64)),
        Sampled(spec, tiles.sampled_tile(target, spec.real, block)),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["avx512", "avx2", "neon"])
@pytest.mark.parametrize(
    "spec",
    [
        SparseSpec(f32, 16, 1),
        SparseSpec(f32, 32, 32),
        SparseSpec(f32, 4, 4),
        SparseSpec(bf16, 16, 1),
    ],
    ids=lambda spec: spec.name,
)
def test_inner_loops_are_full_width_fmas_without_spills(isa, spec):
    target = BASELINES[isa]
    register = {"avx512": "%zmm", "avx2": "%ymm", "neon": r"\.4s"}[isa]
    for kernel in kernels(target, spec):
        loops = [loop for loop in innermost_loops(listing.assembly(kernel, target)) if loop.fmas]
        assert [loop.spills for loop in loops] == [0] * len(loops), kernel.name
        busiest = max(loops, key=lambda loop: loop.fmas)
        fmas = [line for line in busiest.instructions if re.match("vfmadd|fmla", line)]
        assert all(re.search(register, line) for line in fmas), kernel.name
        if isinstance(kernel, SparseForward):
            assert len(fmas) >= kernel.tile.height * kernel.tile.vectors


@pytest.mark.slow
@pytest.mark.parametrize("isa", BASELINES)
@pytest.mark.parametrize(
    ("spec", "activation"),
    [
        (SparseSpec(bf16, 16, 1, gated=True, ragged_outs=True), "gelu"),
        (SparseSpec(f16, 2, 3, row_major=True, ragged_ins=True), "silu"),
        (SparseSpec(f64, 12, 5, ragged_outs=True, ragged_ins=True), "gelu_tanh"),
    ],
    ids=["bf16", "f16", "f64"],
)
def test_objects_call_no_library(isa, spec, activation):
    target = BASELINES[isa]
    for kernel in kernels(target, spec, activation):
        assert undefined_symbols(compiler.to_object(generate(kernel, target), target)) == []


@pytest.mark.slow
@pytest.mark.parametrize("isa", BASELINES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "shape",
    [(16, 999, 999, "NN"), (999, 35, 999, "NT"), (1, 999, 999, "NN"), (1, 999, 999, "NT")],
    ids=str,
)
def test_dense_kernels_neither_spill_nor_call_a_library(isa, dtype, shape):
    target = BASELINES[isa]
    kernel = KernelRequest("gemm", target, dtype, shape=shape).kernel()
    assert undefined_symbols(compiler.to_object(generate(kernel, target), target)) == []
    if isa != "generic":
        assert listing.busiest_loop(listing.assembly(kernel, target)).spills == 0


def test_a_tile_that_exceeds_the_registers_is_refused():
    tile = tiles.BatchTile(columns=8, vectors=2, lanes=8, unroll=4)
    with pytest.raises(ValueError, match=r"exceeds the registers: it keeps 19 .* has 16"):
        generate(SparseInputGrad(SparseSpec(f32, 16, 1), tile), BASELINES["avx2"])


@pytest.mark.parametrize("isa", BASELINES)
def test_the_training_kernels_neither_spill_nor_call_a_library(isa):
    target = BASELINES[isa]
    planes = [
        launch.kernel_for(conv_pass, target, spec)
        for conv_pass, spec in (
            ("forward", PlanesSpec(f32, 16, 9, True, 2, 0, bf16)),
            ("input_grad", PlanesSpec(f32, 16, 9, False, 0, 2)),
            ("weight_grad", PlanesSpec(f32, 16, 1, True, 1, 1)),
        )
    ]
    for kernel in (
        *planes,
        lstm.Gates(f16),
        lstm.GatesGrad(bf16),
        adamw.AdamWStep(f16, bf16, True),
    ):
        assert undefined_symbols(compiler.to_object(generate(kernel, target), target)) == []
    for kernel in planes if isa != "generic" else ():
        loops = innermost_loops(listing.assembly(kernel, target))
        assert [loop.spills for loop in loops if loop.fmas] == [0] * sum(
            loop.fmas > 0 for loop in loops
        )
        assert max(loop.fmas for loop in loops) >= kernel.tile.channels * kernel.tile.vectors
