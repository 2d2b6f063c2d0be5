"""The kernels against dense float64, with poisoned results and every buffer on a guard page."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import numpy_products
import pytest
from guards import guarded, guarded_scratch, poisoned
from hypothesis import given, settings
from hypothesis import strategies as st
from instruction_sets import slow_unless_native
from layout_cases import reference_pack
from references import ACTIVATIONS, assert_close

import blockwright as bw
from blockwright.cpu.common import blocking
from blockwright.cpu.common.backend import this_machine
from blockwright.cpu.common.launch import Machine
from blockwright.jit import native_pool, target

F32, F64, F16, BF16 = np.float32, np.float64, np.float16, ml_dtypes.bfloat16


@dataclass(frozen=True)
class Variant:
    """What selects a kernel. Everything else is drawn, so that few kernels need compiling."""

    isa: str
    block: tuple[int, int]
    dtype: type = F32
    activation: str | None = None
    ragged: bool = False
    gated: bool = False
    row_major: bool = False
    cpu: str = ""
    """Whose tiles to use, in instructions that run here."""

    @property
    def target(self):
        cpu_target = target.for_this_cpu(self.isa)
        if self.cpu and not cpu_target.is_x86:
            pytest.skip("these tiles are for x86")
        return replace(cpu_target, cpu=self.cpu or cpu_target.cpu)

    def __str__(self):
        flags = [name for name in ("ragged", "gated", "row_major") if getattr(self, name)]
        block = "{}x{}".format(*self.block)
        return "-".join(
            [self.isa, block, self.dtype.__name__, str(self.activation), *flags, self.cpu]
        )


VARIANTS = [
    Variant(isa, block, **options)
    for isa in target.BASELINES
    for block, options in [
        ((16, 1), {}),
        ((32, 32), {}),
        ((16, 1), {"dtype": BF16, "activation": "gelu", "ragged": True, "gated": True}),
        ((32, 32), {"dtype": F16, "activation": "relu", "ragged": True}),
        ((12, 5), {"dtype": F64, "activation": "silu", "ragged": True, "row_major": True}),
        ((2, 3), {"activation": "gelu_tanh", "ragged": True}),
    ]
] + [
    Variant("avx2", (1, 1)),
    Variant("avx2", (1, 16), BF16, "fast_gelu", ragged=True),
    Variant("avx2", (3, 7), F16, gated=True, row_major=True),
    Variant("avx2", (4, 4), gated=True),
    Variant("avx2", (8, 8), row_major=True),
    Variant("avx2", (16, 1), F16),
    Variant("avx2", (16, 4), ragged=True),
    Variant("avx2", (24, 9)),
    Variant("avx2", (32, 32), BF16),
    Variant("avx2", (32, 32), ragged=True),
    Variant("avx2", (32, 32), gated=True, row_major=True),
    Variant("avx2", (64, 64), F64),
    Variant("avx2", (127, 2), ragged=True),
    Variant("avx2", (128, 128), ragged=True),
    Variant("avx512", (8, 8), BF16),
    # These use the dot products of bfloat16, on a CPU that has them.
    Variant("avx512", (16, 1), BF16),
    Variant("avx512", (32, 32), BF16, "gelu"),
    Variant("avx512", (16, 4), BF16, ragged=True, row_major=True),
    Variant("avx512", (40, 3), BF16, ragged=True, cpu="znver5"),
    Variant("avx512", (48, 16)),
    Variant("avx512", (16, 1), cpu="znver4"),
    Variant("avx512", (32, 32), cpu="znver4"),
    Variant("avx512", (16, 1), cpu="znver5"),
    Variant("avx512", (32, 32), cpu="znver5"),
    Variant("avx512", (8, 2), F64, ragged=True, cpu="znver5"),
    Variant("avx512", (13, 3), F16, "relu", ragged=True, gated=True, cpu="znver5"),
    Variant("neon", (1, 128), gated=True),
    Variant("neon", (20, 1)),
    Variant("generic", (5, 1), F64),
]


@st.composite
def sides(draw, step, ragged):
    if not ragged or step == 1:
        return step * draw(st.integers(0, max(96 // step, 4)))
    return step * draw(st.integers(0, max(96 // step, 3))) + draw(st.integers(1, step - 1))


@st.composite
def cases(draw, variant):
    shape = tuple(draw(sides(step, variant.ragged)) for step in variant.block)
    grid = [-(-side // step) for side, step in zip(shape, variant.block, strict=True)]
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    mask = rng.random(grid) < draw(st.sampled_from([0.5, 0.15, 1.0, 0.0]))
    return SimpleNamespace(
        layout=bw.Layout(mask, variant.block, shape),
        rng=rng,
        rows=draw(st.sampled_from([17, 1, 2, 3, 7, 16, 33, 0]) | st.integers(4, 80)),
        threads=draw(st.integers(1, 4)),
        at_end=draw(st.booleans()),
        gap=draw(st.sampled_from([0, 3])),
        has_bias=draw(st.booleans()),
        transposed=draw(st.sampled_from([(False, False), (True, True)])),
        # Small enough that these small matrices have several panels, spans and tasks.
        blocking=draw(
            st.none() | st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 70))
        ),
    )


def hostile_memory(case):
    """Poison results and scratch, put them against guard pages, and impose the case's cuts."""

    def imposed_blocking(problem, tile_rows, *, split_rows, **_):
        row_parts, panel_rows, span_cols = case.blocking
        row_shares = blocking._split_evenly(problem.rows, row_parts if split_rows else 1)
        return blocking.Blocking(case.threads, row_shares, (3, 1, 2), panel_rows, span_cols)

    patches = [
        guarded_scratch(at_end=case.at_end),
        mock.patch.object(
            numpy_products, "_empty", lambda *args: poisoned(*args, at_end=case.at_end)
        ),
        mock.patch.object(blocking, "PRODUCTS_PER_THREAD", 1),
        *(
            [mock.patch.object(blocking, "panels_and_spans", imposed_blocking)]
            if case.blocking
            else []
        ),
    ]
    stack = ExitStack()
    for patch in patches:
        stack.enter_context(patch)
    return stack


@pytest.mark.parametrize("variant", [slow_unless_native(x, x.isa) for x in VARIANTS], ids=str)
@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(data=st.data())
def test_all_three_products_equal_dense(variant, data):
    case = data.draw(cases(variant))
    layout, rng, (outs, ins) = case.layout, case.rng, case.layout.shape

    def draw(*shape):
        return rng.standard_normal(shape).astype(variant.dtype).astype(F64)

    def place(array, gap=0):
        return guarded(array.astype(variant.dtype), at_end=case.at_end, gap=gap)

    x, dy, bias = draw(case.rows, ins), draw(case.rows, outs), draw(outs) * case.has_bias
    blocks = reference_pack(layout, draw(outs, ins), padding=np.nan)
    scale = np.ones((layout.nnz, 1, 1))
    gate = None
    if variant.gated:
        scale = draw(layout.nnz, 1, 1) * (rng.random((layout.nnz, 1, 1)) < 0.6)
        blocks[scale.ravel() == 0] = np.nan
        gate = guarded(
            scale.ravel().astype(F64 if variant.dtype is F64 else F32), at_end=case.at_end
        )
    weight = layout.unpack(np.nan_to_num(blocks) * scale)
    values = place(blocks) if variant.row_major else place(blocks.mT).mT
    machine = Machine(variant.target, native_pool.shared_pool(), case.threads)
    options = {"gate": gate, "machine": machine}
    a, b = (
        place(factor.T, case.gap) if transposed else place(factor, case.gap).T
        for factor, transposed in zip((dy, x), case.transposed, strict=True)
    )

    with hostile_memory(case):
        guarded_bias = place(bias) if case.has_bias else None
        y = numpy_products.linear(
            place(x, case.gap),
            values,
            layout,
            guarded_bias,
            activation=variant.activation,
            **options,
        )
        dx = numpy_products.transposed_linear(place(dy, case.gap), values, layout, **options)
        dvalues = numpy_products.sampled_matmul(a, b, layout, **options)

    expected = ACTIVATIONS[variant.activation](x @ weight.T + bias)
    assert_close(y, expected, abs(x) @ abs(weight).T + abs(bias))
    assert_close(dx, dy @ weight, abs(dy) @ abs(weight))
    magnitude = reference_pack(layout, abs(dy).T @ abs(x)) * abs(scale)
    assert_close(dvalues, reference_pack(layout, dy.T @ x) * scale, magnitude)


@pytest.mark.parametrize("block", [(16, 1), (32, 32), (1, 1)], ids=str)
@pytest.mark.parametrize(
    ("rows", "ins", "outs"), [(300, 3072, 256), (16, 8192, 128), (1, 512, 2048)]
)
def test_sizes_that_the_rules_cut_up(block, rows, ins, outs):
    rng = np.random.default_rng(0)
    layout = bw.patterns.random((outs, ins), block, 0.3, seed=0)
    x, dy, dense = (rng.standard_normal(s, F32) for s in ((rows, ins), (rows, outs), (outs, ins)))
    values = layout.pack(dense)
    weight = layout.unpack(values).astype(F64)
    assert_close(numpy_products.linear(x, values, layout), x @ weight.T, abs(x) @ abs(weight).T)
    assert_close(
        numpy_products.transposed_linear(dy, values, layout), dy @ weight, abs(dy) @ abs(weight)
    )
    expected, magnitude = (
        layout.pack(a.T.astype(F64) @ b) for a, b in ((dy, x), (abs(dy), abs(x)))
    )
    assert_close(numpy_products.sampled_matmul(dy.T, x.T, layout), expected, magnitude)


@pytest.mark.parametrize("block", [(16, 1), (32, 32), (12, 5), (2, 3)], ids=str)
@pytest.mark.parametrize("rows", [1, 7, 40])
def test_an_absent_block_does_not_spread_nan(block, rows):
    shape = 3 * block[0] + 1, 3 * block[1] + 1
    layout = bw.Layout(np.eye(4, dtype=bool), block, shape)
    values = layout.pack(np.ones(shape, F32))
    x, dy = np.ones((rows, shape[1]), F32), np.ones((rows, shape[0]), F32)
    x[-1, -1] = dy[-1, -1] = np.inf

    for result in (
        numpy_products.linear(x, values, layout),
        numpy_products.transposed_linear(dy, values, layout),
    ):
        assert result[-1, -1] == np.inf
        assert np.isfinite(result.ravel()[:-1]).all()
    sampled = numpy_products.sampled_matmul(dy.T, x.T, layout)
    corner = np.zeros(block)
    corner[0, 0] = np.inf
    assert (sampled[:3] == rows).all()
    assert (sampled[3] == corner).all()


def test_rows_more_than_two_billion_elements_apart():
    layout = bw.patterns.dense((16, 16), (16, 1))
    values = layout.pack(np.eye(16, dtype=F16))
    # Untouched pages cost nothing.
    x = np.zeros((5, 2**29 + 2**20), F16)[:, :16]
    x[:] = np.arange(80).reshape(5, 16)
    assert (numpy_products.linear(x, values, layout) == x).all()
    assert (numpy_products.transposed_linear(x, values, layout) == x).all()
    assert (
        layout.unpack(numpy_products.sampled_matmul(x.T, x.T, layout)) == x.T.astype(F64) @ x
    ).all()


def test_the_thread_count_changes_no_bit_between_calls():
    layout = bw.patterns.barabasi_albert((1024, 1024), 32, 3, seed=0)
    rng = np.random.default_rng(0)
    x, values = (
        rng.standard_normal((200, 1024), F32),
        layout.pack(rng.standard_normal(layout.shape, F32)),
    )
    for threads in (1, 2, 5):
        machine = this_machine(threads)
        results = {
            numpy_products.linear(x, values, layout, machine=machine).tobytes()
            + numpy_products.transposed_linear(x, values, layout, machine=machine).tobytes()
            + numpy_products.sampled_matmul(x.T, x.T, layout, machine=machine).tobytes()
            for _ in range(5)
        }
        assert len(results) == 1


def test_wrong_arrays_are_named():
    layout = bw.patterns.dense((16, 4), (16, 1))
    x, values = np.ones((2, 4), F32), np.ones((4, 16, 1), F32)
    with pytest.raises(TypeError, match="x must be a NumPy array, got list"):
        numpy_products.linear([1.0] * 4, values, layout)
    with pytest.raises(TypeError, match="values must be a NumPy array, got NoneType"):
        numpy_products.linear(x, None, layout)
    with pytest.raises(TypeError, match="x has dtype >f4"):
        numpy_products.linear(x.astype(">f4"), values, layout)
    with pytest.raises(ValueError, match=r"dy has shape \(2, 4\).* must be 16"):
        numpy_products.transposed_linear(x, values, layout)
    with pytest.raises(ValueError, match=r"gate has shape \(3,\)"):
        numpy_products.linear(x, values, layout, gate=np.ones(3))
