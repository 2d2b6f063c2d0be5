import re

import numpy as np
import pytest
import torch
from assembly import innermost_loops
from elf import undefined_symbols
from emulation import detect_emulated_host
from guards import guarded, poisoned
from integer_builds import BUILDS, RUNNABLE, build_that_runs_here, run_first_task_on_arm

from blockwright.cpu.attention import integer, launch, tiles
from blockwright.cpu.attention.arguments import AttentionSpec, CallArguments, Strided
from blockwright.cpu.common.launch import Machine
from blockwright.jit import compiler, kernel, listing, native_pool, target
from blockwright.jit.scalars import f32
from blockwright.layout import masks

# Heads, key heads, queries, keys, and the sizes of a key and of a value.
CASES = [(4, 2, 70, 131, 32, 32), (1, 1, 200, 1, 32, 32), (1, 1, 9, 515, 20, 24)]


def draw(heads, key_heads, queries, keys, size, value_size):
    shapes = (heads, queries, size), (key_heads, keys, size), (key_heads, keys, value_size)
    return [np.random.default_rng(i).normal(size=(1, *s)).astype("f") for i, s in enumerate(shapes)]


def bind(q, k, v, out, machine, scale, *, at_end=True):
    mask, spec = masks.full(1024), AttentionSpec(f32, q.shape[3], v.shape[3])
    rows = launch.block_rows_touched(mask, 0, q.shape[2])
    call = launch.AttentionCall(mask, spec, 1, q.shape[1], k.shape[1], q.shape[2], rows, scale)
    tensors = [Strided(x, *(stride // 4 for stride in x.strides[:3])) for x in (q, k, v, out)]
    prepared = launch.integer_forward(call, k.shape[2], machine)
    bound = prepared.bind(CallArguments(k.shape[2], 0, 0, None, None, 0), tensors)
    return bound.bind(scratch=poisoned(bound.scratch_bytes, "B", at_end=at_end))


def attend(q, k, v, scale=0.3, build=None, threads=1, *, at_end=True):
    machine = Machine(build or target.host(), native_pool.shared_pool(), threads)
    out = poisoned((*q.shape[:3], v.shape[3]), "f", at_end=at_end)
    operands = [guarded(x, at_end=at_end) for x in (q, k, v)]
    call = bind(*operands, out, machine, scale, at_end=at_end)
    machine.pool.run(call.packer()())
    return out


def error(found, q, k, v, scale=0.3):
    """As a share of the result's own spread."""
    operands = [torch.tensor(x).double() for x in (q, k, v)]
    sdpa = torch.nn.functional.scaled_dot_product_attention
    wanted = sdpa(*operands, scale=scale, enable_gqa=True).numpy()
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("isa", RUNNABLE)
@pytest.mark.parametrize("sizes", CASES, ids=str)
def test_it_is_close_to_float64_on_any_threads_and_stays_inside_its_operands(isa, sizes):
    build, operands = build_that_runs_here(isa), draw(*sizes)
    found = attend(*operands, build=build)
    assert error(found, *operands) < 0.025
    np.testing.assert_array_equal(attend(*operands, build=build, threads=3, at_end=False), found)


@pytest.mark.parametrize("scale", [-0.3, 0.0])
def test_a_scale_need_not_be_positive(scale):
    operands = draw(*CASES[0])
    assert error(attend(*operands, scale), *operands, scale) < 0.025


def test_a_large_bias_or_feature_costs_nothing():
    q, k, v = draw(*CASES[0])
    k[..., 3] += 300
    k[..., 5], q[..., 5], v[..., 7] = k[..., 5] * 100, q[..., 5] / 100, v[..., 7] * 100
    assert error(attend(q, k, v), q, k, v) < 0.025


def test_a_long_tail_of_small_weights_is_kept():
    q, k, v = (np.zeros((1, 1, rows, 32), "f") for rows in (16, 1024, 1024))
    q[..., 0], k[0, 0, 0, 0], v[0, 0, 1:] = 1, 7, 1  # the first key has half of the weight
    assert error(attend(q, k, v, 1.0), q, k, v, 1.0) < 0.04


def test_huge_scores_pick_one_value():
    q, _, v = draw(1, 1, 40, 40, 32, 32)
    q /= np.linalg.norm(q, axis=-1, keepdims=True)
    np.testing.assert_allclose(attend(q * 1e15, q * 1e15, v), v, atol=np.ptp(v) / 500)


@pytest.mark.parametrize("spoilt", range(3))
@pytest.mark.parametrize("number", [np.nan, np.inf])
def test_what_is_not_finite_reaches_the_results_that_depend_on_it(spoilt, number):
    operands, wanted = draw(1, 1, 70, 131, 32, 32), np.zeros((70, 32), bool)
    operands[spoilt][0, 0, 66, 9] = number
    wanted[[np.s_[66], np.s_[:], np.s_[:, 9]][spoilt]] = True
    np.testing.assert_array_equal(~np.isfinite(attend(*operands)[0, 0]), wanted)


@pytest.mark.parametrize("name", BUILDS)
def test_each_build_uses_its_instruction_and_calls_no_library(name):
    build, instruction = BUILDS[name]
    generator = integer.IntegerAttend(AttentionSpec(f32, 64, 64), tiles.integer_tile(build))
    assert undefined_symbols(compiler.to_object(kernel.generate(generator, build), build)) == []
    loops = innermost_loops(listing.assembly(generator, build))
    assert any(re.search(instruction, line) for loop in loops for line in loop.instructions)


@pytest.mark.parametrize("cpu", ["neoverse-n1", "cortex-a53"])
def test_neon_under_emulation(cpu, tmp_path, monkeypatch):
    build, loaded, operands = detect_emulated_host(cpu), [], draw(1, 1, 21, 131, 32, 32)
    monkeypatch.setattr("blockwright.cpu.common.launch.load", lambda k, _: loaded.append(k))
    out = np.zeros_like(operands[0])
    call = bind(*operands, out, Machine(build, native_pool.shared_pool(), 1), 0.3)
    assert (
        error(run_first_task_on_arm(loaded[0], call, out, build, cpu, tmp_path), *operands) < 0.025
    )
