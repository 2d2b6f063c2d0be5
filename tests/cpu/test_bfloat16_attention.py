"""Attention with bfloat16 dot products. A CPU without them runs its float32 kernels here."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from assembly import innermost_loops
from attention_reference import assert_all_close, dense_attention, heads, results_and_gradients
from elf import undefined_symbols
from emulation import detect_emulated_host
from guards import guarded, poisoned
from integer_builds import run_first_task_on_arm, with_feature

import blockwright as bw
from blockwright.cpu.attention import launch
from blockwright.cpu.attention.arguments import AttentionSpec, CallArguments, Strided
from blockwright.cpu.common.launch import Machine
from blockwright.jit import compiler, kernel, listing, native_pool, target
from blockwright.jit.scalars import bf16, f16, f32
from blockwright.layout import masks

BUILDS = {
    "vdpbf16ps": replace(with_feature("avx512", "avx512bf16"), cpu="znver4"),
    "bfdot": with_feature("neon", "bf16"),
}


def draw(heads, key_heads, queries, keys, size, value_size):
    shapes = (heads, queries, size), (key_heads, keys, size), (key_heads, keys, value_size)
    return [np.random.default_rng(i).normal(size=(1, *s)).astype("f") for i, s in enumerate(shapes)]


def bind(prepare, spec, tensors, mask, machine, scale, key_mask=None, *, at_end=True):
    q, k, *_ = tensors
    rows = launch.block_rows_touched(mask, 0, q.shape[2])
    call = launch.AttentionCall(mask, spec, 1, q.shape[1], k.shape[1], q.shape[2], rows, scale)
    strided = [Strided(x, *(stride // x.itemsize for stride in x.strides[:3])) for x in tensors]
    arguments = CallArguments(k.shape[2], 0, 0, key_mask, None, 0)
    bound = prepare(call, machine).bind(arguments, strided)
    return bound.bind(scratch=poisoned(bound.scratch_bytes, "B", at_end=at_end))


def attend(q, k, v, mask, scale=0.3, key_mask=None, threads=1, *, at_end=True):
    """The output and the log-sum-exp of the kernel that rounds float32 operands."""
    machine = Machine(target.host(), native_pool.shared_pool(), threads)
    shapes = (*q.shape[:3], v.shape[3]), (*q.shape[:2], 2, q.shape[2])
    out, statistics = (poisoned(shape, "f", at_end=at_end) for shape in shapes)
    tensors = [*(guarded(x, at_end=at_end) for x in (q, k, v)), out, statistics]
    spec = AttentionSpec(f32, q.shape[3], v.shape[3], dots=True)
    call = bind(launch.forward, spec, tensors, mask, machine, scale, key_mask, at_end=at_end)
    machine.pool.run(call.packer()())
    return out, torch.tensor(statistics[:, :, 1]).log() + torch.tensor(statistics[:, :, 0])


def assert_close_to_float64(found, operands, mask, **options):
    """The operands are rounded first, so what is left is the weights' rounding."""
    is_rounded = target.host().bfloat16_dot or len(found) == 1
    given = [torch.tensor(x).bfloat16() if is_rounded else torch.tensor(x) for x in operands]
    out, lse = dense_attention(*given, mask.to_dense(), **options)
    assert np.linalg.norm(found[0] - out.numpy()) < 2**-8 * np.linalg.norm(out)
    for found_lse in found[1:]:
        torch.testing.assert_close(found_lse.double(), lse, rtol=0, atol=2**-7)


def scattered(queries, keys, block):
    """Each run of queries sees keys that begin and end at odd and even places."""
    rows, cols = np.ogrid[:queries, :keys]
    return bw.Mask.from_dense((abs(rows // 5 * 5 - cols) < 24) & (rows != 3), block=block)


@pytest.mark.parametrize(
    ("sizes", "mask"),
    [
        ((4, 2, 70, 131, 32, 32), masks.full(256)),
        ((1, 1, 200, 1, 32, 32), masks.full(256)),
        ((2, 2, 200, 200, 32, 32), masks.causal(256)),
        ((4, 4, 130, 1155, 32, 32), masks.full(2048)),  # more blocks than a task keeps
        ((4, 1, 100, 99, 19, 45), scattered(100, 99, (16, 17))),
    ],
    ids=["grouped", "one key", "causal", "long", "odd"],
)
def test_rounding_is_close_to_float64_on_any_threads_and_stays_inside_its_operands(sizes, mask):
    operands = draw(*sizes)
    found = attend(*operands, mask)
    assert_close_to_float64(found, operands, mask, scale=0.3)
    np.testing.assert_array_equal(attend(*operands, mask, threads=3, at_end=False)[0], found[0])


@pytest.mark.parametrize("scale", [-0.3, 0.0])
def test_any_scale_with_nan_in_padding(scale):
    clean, mask, is_kept = draw(2, 2, 70, 131, 32, 32), masks.causal(256), np.arange(131) % 5 > 1
    dirty = clean[0], *(np.where(is_kept[:, None], x, np.nan) for x in clean[1:])
    found = attend(*dirty, mask, scale, is_kept)
    assert_close_to_float64(found, clean, mask, scale=scale, key_mask=torch.tensor(is_kept))


def test_huge_scores_pick_one_value():
    q, _, v = draw(1, 1, 90, 90, 32, 32)
    q /= np.linalg.norm(q, axis=-1, keepdims=True)
    np.testing.assert_allclose(attend(q * 1e15, q * 1e15, v, masks.full(90))[0], v, rtol=2**-8)


@pytest.mark.parametrize("spoilt", range(3))
def test_nan_reaches_the_results_that_depend_on_it(spoilt):
    operands, wanted = draw(1, 1, 70, 131, 32, 32), np.zeros((70, 32), bool)
    operands[spoilt][0, 0, 66, 9] = np.nan
    wanted[[np.s_[66], np.s_[:], np.s_[:, 9]][spoilt]] = True
    np.testing.assert_array_equal(np.isnan(attend(*operands, masks.full(256))[0][0, 0]), wanted)


def test_training_with_every_option_and_nan_in_padding():
    """Dropout draws the same in float64."""
    torch.manual_seed(0)
    leaves = [heads(2, *shape, torch.bfloat16) for shape in ((4, 77, 35), (2, 99, 35), (2, 99, 21))]
    mask, is_kept = scattered(77, 99, (64, 33)), torch.rand(2, 99) < 0.8
    options = {"key_mask": is_kept, "softcap": 3.0, "alibi_slopes": torch.rand(4) / 8}

    def run(q, k, v):
        k, v = (x.masked_fill(~is_kept[:, None, :, None], math.nan) for x in (k, v))
        torch.manual_seed(1)
        results = bw.attention(q, k, v, mask, dropout_p=0.25, return_lse=True, **options)
        return results_and_gradients(results, leaves)

    assert_all_close(run(*leaves), run(*(x.double() for x in leaves)), torch.bfloat16)


@pytest.mark.parametrize("scale", [0.3, 1e7])
def test_training_rounds_no_score_and_its_passes_agree(scale):
    torch.manual_seed(0)
    leaves, mask = [heads(1, 2, 99, 64, torch.bfloat16) for _ in range(3)], masks.causal(99)
    found = bw.attention(*leaves, mask, scale=scale, return_lse=True)
    wanted = dense_attention(*leaves, mask.to_dense(), scale=scale)
    assert_all_close(found[1:], wanted[1:], torch.float32)
    grads = (results_and_gradients(results[:1], leaves) for results in (found, wanted))
    assert_all_close(*grads, torch.bfloat16)


def test_other_types_and_targets_take_no_dot_products():
    intel = replace(BUILDS["vdpbf16ps"], cpu="sapphirerapids")
    for build, dtype in (intel, bf16), (BUILDS["bfdot"], f16), (BUILDS["bfdot"], f32):
        spec = AttentionSpec(dtype, 64, 64)
        assert launch.forward_kernel(spec, build, 64, 64).spec == spec
        assert launch.backward_kernel(spec, build, 64).spec == spec


@pytest.mark.parametrize("instruction", BUILDS)
@pytest.mark.parametrize("products", [2, pytest.param(7, marks=pytest.mark.slow)])
def test_each_build_uses_its_instruction_without_spills_or_libraries(instruction, products):
    build = BUILDS[instruction]
    generator = launch.forward_kernel(AttentionSpec(f32, 64, 64, dots=True), build, 64, 64)
    if products > 2:
        generator = launch.backward_kernel(AttentionSpec(bf16, 64, 64), build, 64)
    assert undefined_symbols(compiler.to_object(kernel.generate(generator, build), build)) == []
    tile, loops = generator.tile, innermost_loops(listing.assembly(generator, build))
    dots = tile.height * tile.vectors * tile.unroll
    whole = [loop for loop in loops if "".join(loop.instructions).count(instruction) == dots]
    assert [loop.spills for loop in whole] == [0] * products


@pytest.fixture
def on_arm(tmp_path, monkeypatch):
    """Runs a call of one task, and returns the tensor with the given number."""
    build, loaded = detect_emulated_host("max"), []

    def run(prepare, spec, tensors, mask, number):
        with monkeypatch.context() as patch:
            patch.setattr("blockwright.cpu.common.launch.load", lambda k, _: loaded.append(k))
            call = bind(
                prepare, spec, tensors, mask, Machine(build, native_pool.shared_pool(), 1), 0.3
            )
        assert loaded[-1].spec.dots
        return run_first_task_on_arm(loaded[-1], call, tensors[number], build, "max", tmp_path)

    return run


def test_rounding_under_emulation(on_arm):
    operands, mask = draw(1, 1, 61, 99, 19, 32), scattered(61, 99, (64, 33))
    tensors = [*operands, np.zeros((1, 1, 61, 32), "f"), np.zeros((1, 1, 2, 61), "f")]
    out = on_arm(launch.forward, AttentionSpec(f32, 19, 32, dots=True), tensors, mask, 3)
    assert_close_to_float64([out], operands, mask, scale=0.3)


@pytest.mark.slow
def test_training_under_emulation(on_arm):
    torch.manual_seed(0)
    leaves = [heads(1, 1, rows, 16, torch.bfloat16) for rows in (61, 99, 99)]
    mask, spec = scattered(61, 99, (64, 33)), AttentionSpec(bf16, 16, 16)
    out, lse = dense_attention(*leaves, mask.to_dense(), scale=0.3)
    d_out = torch.randn(out.shape).bfloat16()
    wanted = [out, *torch.autograd.grad(out, leaves, d_out.double())]

    def array(x, dtype=ml_dtypes.bfloat16):
        return x.detach().float().numpy().astype(dtype)

    operands, halves = list(map(array, leaves)), np.zeros((1, 1, 61, 16), ml_dtypes.bfloat16)
    tensors = [*operands, halves, np.zeros((1, 1, 2, 61), "f")]
    found = [on_arm(launch.forward, spec, tensors, mask, 3)]
    lse, sums = array(lse[..., None], "f"), [np.zeros((1, 1, 99, 16), "f") for _ in range(2)]
    tensors = [*operands, array(out), lse, array(d_out), np.zeros_like(lse), halves, *sums]
    found += [on_arm(launch.backward, spec, tensors, mask, number) for number in (7, 8, 9)]
    assert_all_close([torch.tensor(x.astype("f")) for x in found], wanted, torch.bfloat16)
