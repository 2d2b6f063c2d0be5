"""Each instruction set's tiles, with every operand and the scratch against guard pages."""

from unittest import mock

import numpy as np
import pytest
import torch
from assembly import innermost_loops
from attention_reference import assert_all_close, dense_attention, results_and_gradients
from elf import undefined_symbols
from guards import guarded_scratch, poisoned
from instruction_sets import slow_unless_native

import blockwright as bw
from blockwright.cpu.attention.arguments import AttentionSpec
from blockwright.cpu.attention.backward import AttendGrad
from blockwright.cpu.attention.decode import Decode
from blockwright.cpu.attention.forward import Attend
from blockwright.cpu.attention.softmax import Softmax
from blockwright.cpu.attention.steps import ScoreBlocks, WeightedSum, WeightedSumTransposed
from blockwright.cpu.attention.tiles import DecodeTile, attention_tile
from blockwright.cpu.common.backend import this_machine
from blockwright.jit import compiler, listing, target
from blockwright.jit.kernel import generate
from blockwright.jit.scalars import bf16, f16, f32, f64
from blockwright.ops import machine


def guarded_empty(shape, dtype, at_end):
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    memory = poisoned((*shape, dtype.itemsize), np.uint8, at_end=at_end)
    return torch.from_numpy(memory).view(dtype)[..., 0]


@pytest.fixture(params=[slow_unless_native(isa, isa) for isa in target.BASELINES])
def guard(request):
    """Runs a function on three threads, and makes its inputs, with either end guarded."""
    test_machine = this_machine(3)._replace(target=target.for_this_cpu(request.param))

    def run(function, shapes, dtype):
        for at_end in (False, True):

            def new_empty(like, shape, dtype=None, at_end=at_end):
                return guarded_empty(tuple(shape), dtype or like.dtype, at_end)

            torch.manual_seed(0)
            leaves = [guarded_empty(shape, dtype, at_end).normal_() for shape in shapes]
            with (
                mock.patch.object(machine, "current", return_value=test_machine),
                mock.patch.object(torch.Tensor, "new_empty", new_empty),
                guarded_scratch(at_end=at_end),
            ):
                function(*(leaf.requires_grad_() for leaf in leaves))

    return run


def speckled_mask(shape, block):
    """Absent, full and partial blocks, and some queries that see nothing."""
    rng = np.random.default_rng(0)
    rows, cols = np.ogrid[: shape[2], : shape[3]]
    block_types = rng.integers(4, size=(*shape[:2], 20, 20))[
        ..., rows // block[0], cols // block[1]
    ]
    allowed = np.choose(
        block_types, [False, True, rng.random(shape) < 0.3, abs(rows - cols) % 97 < 9]
    )
    allowed[..., 3, :] = False
    return bw.Mask.from_dense(allowed, block=block)


EVERYTHING = {"softcap": 2.0, "alibi_slopes": torch.tensor([0.5, 0.01, 0.0, 0.1])}


@pytest.mark.parametrize(
    ("dtype", "sizes", "blocks", "options"),
    [
        (torch.float32, (64, 64), [(64, 64), (128, 32), (100, 17)], {}),
        (torch.float32, (19, 45), [(16, 16), (16, 128)], EVERYTHING),
        (torch.bfloat16, (1, 7), [(64, 48)], {}),
        (torch.float64, (10, 3), [(32, 64)], EVERYTHING),
    ],
    ids=["plain", "options", "bf16", "f64"],
)
def test_both_passes_and_decoding(guard, dtype, sizes, blocks, options):
    key_mask = torch.arange(150) % torch.tensor([[200], [67]]) != 66
    for block in blocks:
        mask = speckled_mask((2, 4, 200, 190), block)
        for queries, offsets in [(163, (37, 40)), (129, (0, 0)), (1, (199, 5)), (2, (127, 0))]:
            keywords = options | {"q_offset": offsets[0], "kv_offset": offsets[1]}
            keywords |= {"key_mask": key_mask} if offsets[1] else {}

            def check(*leaves, mask=mask, keywords=keywords):
                expected = dense_attention(*leaves, mask.to_dense(), **keywords)
                actual = bw.attention(*leaves, mask, return_lse=True, **keywords)
                assert_all_close(
                    results_and_gradients(actual, leaves),
                    results_and_gradients(expected, leaves),
                    dtype,
                )

            shapes = (2, 4, queries, sizes[0]), (2, 2, 150, sizes[0]), (2, 2, 150, sizes[1])
            guard(check, shapes, dtype)


@pytest.mark.parametrize("queries", [1, 20, 32])
def test_equal_keys_tie_in_tiles_of_every_height(guard, queries):
    """At these scores, one rounding error would give a key all of the weight or none."""

    def check(q, k, v):
        q, k = (3e4 * x.detach() for x in (q, k[:, :, :1].expand_as(v).contiguous()))
        out = bw.attention(q, k, v, bw.masks.full(queries, 31))
        mean = v.double().mean(2, keepdim=True).expand_as(out)
        assert_all_close(*(results_and_gradients([x], [v]) for x in (out, mean)), v.dtype)

    guard(check, [(1, 2, queries, 64), (1, 2, 31, 64), (1, 2, 31, 64)], torch.float32)


@pytest.mark.parametrize(("sizes", "options"), [((64, 64), {}), ((19, 45), EVERYTHING)])
def test_huge_scores(guard, sizes, options):
    """One key takes all of each query's weight."""
    mask = speckled_mask((1, 4, 70, 90), (48, 32))
    options = options | {"scale": 1e7, "q_offset": 0} | ({"softcap": 1e9} if options else {})

    def check(*leaves):
        expected = dense_attention(*leaves, mask.to_dense(), **options)[:1]
        actual = [bw.attention(*leaves, mask, **options)]
        assert_all_close(
            results_and_gradients(actual, leaves),
            results_and_gradients(expected, leaves),
            torch.float32,
        )

    for queries in (1, 70):
        shapes = (1, 4, queries, sizes[0]), (1, 2, 90, sizes[0]), (1, 2, 90, sizes[1])
        guard(check, shapes, torch.float32)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 37), (torch.float16, 8)])
def test_the_separate_steps(guard, dtype, size):
    for block in (64, 64), (100, 17):
        mask = speckled_mask((1, 2, 131, 150), block)

        def check(q, k, v, mask=mask):
            weights = bw.attention_softmax(bw.attention_scores(q, k, mask), mask)
            actual = [bw.attention_values(weights, v, mask)]
            expected = dense_attention(q, k, v, mask.to_dense())[:1]
            assert_all_close(
                results_and_gradients(actual, (q, k, v)),
                results_and_gradients(expected, (q, k, v)),
                dtype,
            )

        guard(check, [(2, 2, 131, size), (2, 1, 150, size), (2, 1, 150, size)], dtype)


@pytest.mark.parametrize("isa", ["avx512", "avx2", "neon"])
@pytest.mark.parametrize("kernel_type", [Attend, AttendGrad])
def test_the_products_do_not_spill(isa, kernel_type):
    cpu = target.BASELINES[isa]
    tile = attention_tile(cpu, f32, 64)
    loops = innermost_loops(listing.assembly(kernel_type(AttentionSpec(f32, 64, 64), tile), cpu))
    whole = [loop for loop in loops if loop.fmas == tile.height * tile.vectors * tile.unroll]
    assert [loop.spills for loop in whole] == [0] * (2 if kernel_type is Attend else 7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("isa", "dtype"), [("avx512", f16), ("avx2", f64), ("neon", bf16), ("generic", f16)]
)
def test_objects_call_no_library(isa, dtype):
    cpu, spec = target.BASELINES[isa], AttentionSpec(dtype, 20, 256, True, True, True)
    tile = attention_tile(cpu, spec.real, 64)
    tiled = [
        kernel_type(spec, tile)
        for kernel_type in (Attend, AttendGrad, ScoreBlocks, WeightedSum, WeightedSumTransposed)
    ]
    for kernel in (*tiled, Decode(spec, DecodeTile()), Softmax(dtype)):
        assert undefined_symbols(compiler.to_object(generate(kernel, cpu), cpu)) == []
