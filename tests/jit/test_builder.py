import ctypes

import ml_dtypes
import numpy as np
import pytest
from assembly import innermost_loops
from elf import undefined_symbols
from guards import guarded, poisoned

from blockwright.jit import compiler, target
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import bf16, f16, f32, i8, i64

TARGETS = pytest.mark.parametrize("isa", sorted({"generic", target.host().isa}))
HALVES = pytest.mark.parametrize(
    ("scalar", "dtype"), [(f16, np.float16), (bf16, ml_dtypes.bfloat16)]
)


def run(k, *arguments):
    entry_point = compiler.link(compiler.to_object(k.finish(), k.target), k.name)
    numbers = [a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments]
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(numbers))(entry_point)(*numbers)


def convert(isa, source, stored, scalar, dtype):
    k = Builder(target.for_this_cpu(isa), "convert")
    source_at, to = Pointer(k.parameter("given"), stored), Pointer(k.parameter("to"), scalar)
    count = k.parameter("count")
    with k.loop(count, step=8) as i:
        (to + i).store_first(count - i, (source_at + i).load_first(count - i, 8))
    result = poisoned(len(source), dtype, at_end=True)
    run(k, guarded(source, at_end=True), result, len(source))
    return result


def assert_same_bits(result, expected):
    numbers = ~np.isnan(expected.astype(np.float32))
    assert np.isnan(result[~numbers].astype(np.float32)).all()
    assert result[numbers].tobytes() == expected[numbers].tobytes()


@TARGETS
@HALVES
def test_every_16_bit_float_widens_exactly(isa, scalar, dtype):
    all_values = np.arange(2**16 + 3).astype(np.uint16).view(dtype)
    assert_same_bits(
        convert(isa, all_values, scalar, f32, np.float32), all_values.astype(np.float32)
    )


@TARGETS
@HALVES
def test_narrowing_rounds_to_nearest_even(isa, scalar, dtype):
    # Every leading 20 bits, at and on both sides of each possible tie.
    leading = np.arange(2**20, dtype=np.uint32) << 12
    floats = np.concatenate([leading - 1, leading, leading + 1])[:-3].view(np.float32)
    with np.errstate(all="ignore"):
        assert_same_bits(convert(isa, floats, f32, scalar, dtype), floats.astype(dtype))


@pytest.mark.parametrize(("start", "stop", "step"), [(0, 10, 1), (3, 20, 4), (5, 5, 1), (7, 2, 1)])
def test_loops_and_conditions_follow_python(start, stop, step):
    k = Builder(target.host(), "sum_of_odd")
    result, total = Pointer(k.parameter("result"), i64), k.variable(0)
    first, end = k.parameter("start"), k.parameter("stop")
    with k.loop(end, start=first, step=step) as i, k.when((i % 2).equals(1)):
        total += i
    result[0] = total
    out = np.full(1, -1)
    run(k, out, start, stop)
    assert out[0] == sum(i for i in range(start, stop, step) if i % 2)


def test_mistakes_are_caught_while_generating():
    k = Builder(target.host(), "wrong")
    number = k.parameter("n")
    with pytest.raises(TypeError, match=r"use Builder\.when"):
        bool(number > 0)
    with pytest.raises(TypeError, match="cannot combine i64 with float"):
        number + k.constant(1, f32)
    with pytest.raises(TypeError, match="cannot store i64 as f32"):
        Pointer(number, f32).store(number)


@pytest.mark.parametrize("isa", ["avx2", "avx512", "neon"])
def test_the_listing_sees_spills_and_library_calls(isa):
    """The checks that real kernels pass must be able to fail."""
    k = Builder(target.BASELINES[isa], "greedy")
    data, lanes = Pointer(k.parameter("data"), f32), k.target.lanes(f32)
    totals = [k.accumulator(f32, lanes) for _ in range(40)]
    with k.loop(k.parameter("count")) as i:
        for j, total in enumerate(totals):
            total += (data + i + j * lanes).load(lanes) * data[i]
    data[0] = k.call("sinf", sum(totals[1:], totals[0].get()).fold(1), returns=data[0])
    (loop,) = innermost_loops(compiler.to_assembly(k.finish(), k.target))
    assert loop.fmas == 40
    assert loop.spills > 0
    assert loop.registers == k.target.registers
    assert undefined_symbols(compiler.to_object(k.finish(), k.target)) == ["sinf"]


@pytest.mark.parametrize("scalar", [i8, bf16, f16, f32], ids=str)
@pytest.mark.parametrize("lanes", [8, 16, 32])
def test_a_count_that_llvm_knows_stores_no_more_than_that(scalar, lanes):
    k, counts = Builder(target.host(), "store"), (0, 1, 2, 3, lanes - 1)
    source, to = (Pointer(k.parameter(name), scalar) for name in ("source", "to"))
    for row, count in enumerate(counts):
        (to + row * lanes).store_first(k.index(count), source.load(lanes))
    result = np.full((len(counts), lanes), 0x11, f"u{scalar.size}")
    run(k, np.full(lanes, 0x22, result.dtype), result)
    assert result.tolist() == [[0x22] * count + [0x11] * (lanes - count) for count in counts]
