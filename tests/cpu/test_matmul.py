"""The dense product on NumPy arrays, against float64, on guard pages."""

import tracemalloc
from unittest import mock

import ml_dtypes
import numpy as np
import processes
import pytest
from guards import guarded, guarded_scratch, poisoned
from hypothesis import given, settings
from hypothesis import strategies as st
from references import assert_close

import blockwright as bw
from blockwright.cpu.common import blocking
from blockwright.cpu.common.backend import NUMPY, this_machine
from blockwright.cpu.common.view import View
from blockwright.cpu.dense import tiles
from blockwright.cpu.dense.launch import DenseLaunch
from blockwright.jit import target
from blockwright.jit.scalars import f16, f32
from blockwright.tuning.choice import RULE, Choice

F32, F64, F16, BF16 = np.float32, np.float64, np.float16, ml_dtypes.bfloat16

VARIANTS = [
    *(("avx2", F32, RULE, op) for op in ("NN", "NT", "TN", "TT")),
    *((isa, F32, RULE, op) for isa in ("avx512", "neon", "generic") for op in ("NN", "NT")),
    ("avx2", BF16, RULE, "NN"),
    *(("avx512", BF16, RULE, op) for op in ("NT", "TN")),
    ("avx2", F16, RULE, "NT"),
    ("avx2", F64, RULE, "TN"),
    ("generic", F16, RULE, "TT"),
    ("avx2", F32, Choice(tile="other", unroll="more", packing="all"), "NT"),
    ("avx512", BF16, Choice(tile="other", unroll="less", packing="other"), "NN"),
]
SIDES = st.sampled_from([1, 2, 6, 16, 17, 35, 96, 97, 200]) | st.integers(1, 120)


def normal(*shape, dtype=F32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize(("isa", "dtype", "choice", "op"), VARIANTS, ids=str)
@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(
    m=SIDES,
    n=SIDES,
    k=SIDES | st.sampled_from([0, 300]),
    beta=st.sampled_from([0, -0.5]),
    gap=st.sampled_from([0, 5]),
    at_end=st.booleans(),
    threads=st.integers(1, 4),
    small_caches=st.booleans(),
)
def test_the_kernels_equal_float64(
    isa, dtype, choice, op, m, n, k, beta, gap, at_end, threads, small_caches
):
    def place(array, order="N"):
        return guarded(array, at_end=at_end, gap=gap) if order == "N" else place(array.T).T

    a, b = place(normal(m, k, dtype=dtype), op[0]), place(normal(k, n, dtype=dtype, seed=1), op[1])
    before = normal(m, n, dtype=dtype, seed=2)
    c = place(before if beta else poisoned((m, n), dtype, at_end=True))
    views = map(NUMPY.view, (a, b, c))
    machine = this_machine(threads)._replace(target=target.for_this_cpu(isa))
    # With these, small matrices have several steps of depth, blocks of columns and tasks.
    small = {
        "cache_bytes_per_thread": lambda level, threads: (
            (256 if level == 1 else 16384) // target.threads_sharing(level, threads)
        ),
        "_LEAST_DEPTH_STEP": 32,
        "_LEAST_SPLIT_DEPTH": 16,
    }
    with (
        mock.patch.multiple(tiles, **small if small_caches else {"BAND_TILES": tiles.BAND_TILES}),
        mock.patch.object(blocking, "PRODUCTS_PER_THREAD", 1),
        guarded_scratch(at_end=at_end),
    ):
        launch = DenseLaunch(*views, machine, choice)
        launch.run(*(x.ctypes.data for x in (a, b, c)), 2.0, beta)
    a, b, before = (x.astype(F64) for x in (a, b, before))
    assert_close(c, 2 * a @ b + beta * before, 2 * abs(a) @ abs(b) + abs(beta * before))


def restride(array, how):
    if how == "reversed":
        return np.asfortranarray(array)
    if how == "spread":
        return np.stack([array, array * np.nan], -1)[..., 0]
    if how == "flipped":
        return array[::-1].copy()[::-1]
    if how == "misaligned":
        records = np.zeros(array.shape, [("byte", "u1"), ("number", array.dtype)])
        records["number"] = array
        return records["number"]
    return array


STRIDES = st.sampled_from(["same", "reversed", "spread", "flipped", "misaligned"])


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    data=st.data(), strides=st.tuples(STRIDES, STRIDES, STRIDES), beta=st.sampled_from([None, 0, 3])
)
def test_batches_vectors_empty_dimensions_and_any_strides(data, strides, beta):
    m, n, k, *batch = data.draw(st.lists(st.sampled_from([3, 1, 2, 0]), min_size=3, max_size=5))

    def operand(rows, cols, seed):
        leading = [
            data.draw(st.sampled_from([size, 1])) for size in batch[data.draw(st.integers(0, 2)) :]
        ]
        shape = data.draw(st.sampled_from([(*leading, rows, cols), (k,)]))
        return np.rint(3 * normal(*shape, seed=seed))

    a, b = operand(m, k, 0), operand(k, n, 1)
    expected = np.asarray(-2 * (a @ b))
    out = None
    if beta is not None:
        out = np.full(expected.shape, 1 if beta else np.nan, F32)
        out, expected = restride(out, strides[2]) if out.ndim else out, expected + beta
    result = bw.matmul(
        restride(a, strides[0]), restride(b, strides[1]), out=out, alpha=-2, beta=beta or 0
    )
    assert out is None or result is out
    np.testing.assert_array_equal(result, expected.astype(F32), strict=True)


@pytest.mark.parametrize("op", ["NN", "NT", "TN", "TT"])
def test_transposed_and_padded_views_are_not_copied(op):
    a, b = (normal(600, 700)[:512, :512] for _ in op)
    a, b = (x if order == "N" else x.T for x, order in zip((a, b), op, strict=True))
    out = np.empty((512, 512), F32).T
    bw.matmul(a, b, out=out)
    tracemalloc.start()
    bw.matmul(a, b, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < a.nbytes // 16
    assert_close(out, a.astype(F64) @ b, abs(a) @ abs(b))


@pytest.mark.parametrize(("m", "n"), [(4, 24), (24, 4), (1, 1)])
def test_the_inner_dimension_is_split_when_the_output_is_small(m, n):
    a, b, c = normal(m, 400_000), normal(400_000, n, seed=1), np.ones((m, n), F32)
    launch = DenseLaunch(*map(NUMPY.view, (a, b, c)), this_machine(4))
    assert launch.blocking.depth_parts == 4
    launch.run(*(x.ctypes.data for x in (a, b, c)), 0.5, 2.0)
    assert_close(c, 0.5 * a.astype(F64) @ b + 2, abs(a) @ abs(b) / 100)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_16_bit_sums_are_kept_in_fp32(dtype):
    assert (bw.matmul(np.ones((8, 16384), dtype), np.ones((16384, 8), dtype)) == 16384).all()


@pytest.mark.parametrize("scalar", [f32, f16])
@pytest.mark.parametrize(
    "shape", [(10**6,) * 3, (16, 10**8, 10**8), (1, 10**9, 10**9), (4, 4, 10**10)]
)
def test_scratch_is_bounded_whatever_the_size(scalar, shape):
    m, n, k = shape
    a, b, c = (View(scalar, sides, (sides[1], 1)) for sides in ((m, k), (k, n), (m, n)))
    assert DenseLaunch(a, b, c, this_machine(2)).scratch_bytes < 16 << 20


def test_matrices_of_more_than_two_billion_elements():
    # Pages that are only read cost no memory.
    big = np.zeros((2**16 + 8, 2**15), F16)
    big[-1, -1], big[-2, 0], big[0, 0] = 1, 2, 3
    by_rows = bw.matmul(big, np.ones((2**15, 2), F16))
    assert (by_rows[[-1, -2, 0, 1], 0].tolist(), by_rows.sum()) == ([1, 2, 3, 0], 12)
    assert bw.matmul(np.ones(len(big), F16), big)[[0, 1, -1]].tolist() == [5, 0, 1]
    corners = big[:: 2**14, :8]
    bw.matmul(np.ones((5, 3), F16), np.ones((3, 8), F16), out=corners)
    assert (big[2**16, :9] == [3] * 8 + [0]).all()


@pytest.mark.parametrize("beta", [0, 1])
@pytest.mark.parametrize(
    "pick", [lambda x: (x, x, x), lambda x: (x.T, x + 0, x), lambda x: (x[:299], x + 0, x[1:])]
)
def test_an_out_that_overlaps_an_input_gets_the_right_result(pick, beta):
    a, b, out = pick(np.rint(normal(300, 300)))
    expected = a @ b + beta * out
    assert (bw.matmul(a, b, out=out, beta=beta) == expected).all()


ONES = np.ones((4, 4), F32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"b": ONES[:3]}, ValueError, r"a has shape \(4, 4\) and b has \(3, 4\)"),
        ({"a": ONES[0, 0, ...]}, ValueError, r"a has shape \(\)"),
        (
            {"a": np.ones((2, 4, 4), F32), "b": np.ones((3, 4, 4), F32)},
            ValueError,
            "do not broadcast",
        ),
        ({"b": ONES.astype(F16)}, TypeError, "b has dtype float16 but a has float32"),
        ({"a": ONES.astype(int)}, TypeError, "a has dtype int64"),
        ({"a": ONES.tolist()}, TypeError, "a must be a NumPy array, got list"),
        ({"a": np.ma.array(ONES)}, TypeError, "got MaskedArray"),
        ({"out": np.ones((4, 5), F32)}, ValueError, r"out has shape \(4, 5\)"),
        ({"out": np.ones((4, 4))}, TypeError, "out has dtype float64"),
        ({"out": np.broadcast_to(ONES, (4, 4))}, ValueError, "out is read-only"),
        ({"out": np.ndarray((4, 4), F32, ONES.copy(), strides=(4, 4))}, ValueError, "may overlap"),
        ({"beta": 1}, ValueError, "no out for it to scale"),
        ({"alpha": "2"}, TypeError, "alpha must be a real number, got str"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        bw.matmul(**{"a": ONES, "b": ONES} | arguments)


def test_it_needs_no_pytorch():
    out, _ = processes.run(
        """
        import sys
        sys.modules["torch"] = None
        import numpy as np
        import blockwright as bw

        x = np.ones((3, 5), "f")
        print(bw.matmul(x, x.T).sum(), bw.PackedLinear(x, storage="int8")(x).round().sum())
        """
    )
    assert out == "45.0 45.0\n"
