"""The runtime's kernels stay inside their operands, and their real builds call no library."""

from pathlib import Path

import numpy as np
import pytest
import torch
from assembly import innermost_loops
from elf import undefined_symbols
from guards import guarded, poisoned
from programs import assembled, exported, operators
from torch import nn

import blockwright as bw
from blockwright.cpu.conv.dense import Convolve
from blockwright.cpu.conv.tiles import conv_tile
from blockwright.cpu.fused.rows import Access, RowChain
from blockwright.jit import compiler, kernel, listing, streams
from blockwright.jit.scalars import bf16, f32
from blockwright.jit.target import BASELINES
from blockwright.program import file
from blockwright.program.graph import Type
from blockwright.program.lower import lowering
from blockwright.program.operators import Elementwise, Reduce
from blockwright.program.operators.elementwise import FUNCTIONS


@pytest.fixture(params=[False, True], ids=["at the start", "at the end"])
def guard(request, monkeypatch):
    """Every buffer, weight and input gets memory of its own, poisoned and against a guard page."""
    empty, constant = lowering.Lowering.empty, lowering.Lowering.constant

    def empty_guarded(plan, value_type):
        region = empty(plan, value_type)
        if plan.steps or plan.label.operator != "copy":  # the inputs come first
            region.buffer.size += 1  # so that an output is copied from it
            memories.append(poisoned(value_type.nbytes, np.uint8, at_end=request.param))
            addresses[region.buffer] = memories[-1].ctypes.data
        return region

    def append(plan, word, *rest):
        address = addresses.get(getattr(word, "buffer", None))
        is_guarded = address and word.buffer.external is None
        link(plan, address + word.offset if is_guarded else word, *rest)

    def protect(array):
        return guarded(np.asarray(array), at_end=request.param)

    memories, addresses, link = [], {}, bw.runtime.plan.Plan._append
    monkeypatch.setattr(lowering.Lowering, "empty", empty_guarded)
    monkeypatch.setattr(
        lowering.Lowering, "constant", lambda plan, array: constant(plan, protect(array))
    )
    monkeypatch.setattr(bw.runtime.plan.Plan, "_append", append)
    return protect


def assert_matches_the_interpreter(program, *inputs):
    for found, wanted in zip(
        program(*inputs).values(), program.interpret(*inputs).values(), strict=True
    ):
        np.testing.assert_allclose(found, wanted, atol=1e-4, equal_nan=False)


def test_every_kind_of_operator(guard):
    program = bw.runtime.Program(file.read(Path(__file__).with_name("version_1.bwx")))
    rng = np.random.default_rng(0)
    for batch, length in ((1, 1), (3, 9), (2, 32)):
        ids, image = (
            rng.integers(10, size=(batch, length)),
            rng.random((batch, 2, 3, 3), np.float32),
        )
        assert_matches_the_interpreter(program, guard(ids), guard(image))


@pytest.mark.parametrize("activations", ["int8", "bfloat16"])
@pytest.mark.parametrize(
    ("channels", "window", "stride", "dilation", "margins"),
    [(6, 3, 2, 1, (1, 1, 1, 1)), (2, (2, 5), 1, 2, (0, 3, 2, 0)), (700, 3, 1, 1, (5, 0, 0, 4))],
)
def test_narrow_convolutions_of_padded_images(
    guard, tmp_path, activations, channels, window, stride, dilation, margins
):
    torch.manual_seed(0)
    layer = nn.Conv2d(channels, 35, window, stride, dilation=dilation)
    model, x = nn.Sequential(nn.ZeroPad2d(margins), layer), torch.randn(3, channels, 9, 11) + 1
    program = exported(tmp_path, model, x, activations=activations)
    assert "conv" not in operators(program)
    wanted = model.double()(x.double()).detach().numpy()
    for count in (1, 3):
        found = program(guard(x[:count].numpy()))["output_0"]
        assert abs(found - wanted[:count]).max() < 0.02 * abs(wanted).max()


@pytest.mark.parametrize("function", ["mean", "sum", "max"])
@pytest.mark.parametrize("axes", [(0, 2, 3, 1), (3, 0, 1, 2)])
def test_a_reduction_across_channels_that_lie_together(guard, function, axes):
    lines = [f"%t = transpose(%x, axes={list(axes)})", f"%y = {function}(%t)"]
    program = assembled(["%x: float32[n, 49, 2, 70]"], lines, ["%y"], sizes="n")
    x = np.random.default_rng(0).standard_normal((3, 49, 2, 70), np.float32)
    found = program(guard(x))["y"]
    wanted = getattr(np, function)(x.astype(float).transpose(axes), -1, keepdims=True)
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    alone = program(guard(x[:1]))["y"]
    np.testing.assert_array_equal(alone, found.take([0], axes.index(0)))


def test_attention_with_a_bias(guard):
    inputs = ["%q: float32[1, 2, n, 5]", "%bias: float32[n, n]"]
    program = assembled(
        inputs, ["%y, %s = attention(%q, %q, %q, %bias, _, scale=1.0)"], ["%y"], sizes="n"
    )
    rng = np.random.default_rng(0)
    for n in (1, 17, 65):
        bias = np.where(np.tri(n, k=-1), rng.random((n, n)), -np.inf).astype(np.float32)
        assert_matches_the_interpreter(
            program, guard(rng.random((1, 2, n, 5), np.float32)), guard(bias)
        )


@pytest.mark.parametrize("isa", BASELINES)
def test_objects_call_no_library_and_convolution_does_not_spill(isa):
    target, real = BASELINES[isa], Type("float32", ())
    names = [name for name, rule in FUNCTIONS.items() if rule.dtypes == ("float32",)]
    chain = [
        Elementwise(name).instruction(real, (i, 0)[: FUNCTIONS[name].operands])
        for i, name in enumerate(names)
    ]
    chain.append(Reduce("mean").instruction(real, (len(chain),)))
    rows = RowChain((Access(f32, "contiguous"), Access(f32, "single")), tuple(chain))
    conv = Convolve(bf16, "gelu", conv_tile(target, f32, 64))
    for generator in (rows, conv, streams.RunStream(), streams.WhileLoop()):
        assert (
            undefined_symbols(compiler.to_object(kernel.generate(generator, target), target)) == []
        )
    plain = innermost_loops(listing.assembly(Convolve(f32, None, conv.tile), target))
    assert isa == "generic" or max(plain, key=lambda loop: loop.fmas).spills == 0
