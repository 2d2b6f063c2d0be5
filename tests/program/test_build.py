"""The decompositions, called as a front end without PyTorch would, against float64."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import blockwright as bw
from blockwright.layout.window import Window
from blockwright.program import interpreter
from blockwright.program.build import (
    attention,
    convolution,
    elementwise,
    indexing,
    norms,
    pooling,
    products,
    reductions,
    shapes,
)
from blockwright.program.build.builder import GraphBuilder, UnsupportedError
from blockwright.program.graph import Graph, Type, Value, constant
from blockwright.program.operators import Attention
from blockwright.program.passes import run_passes
from blockwright.program.sizes import size_named


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def stored(tensor):
    return constant(tensor.numpy())


def assert_builds(build, expected, *tensors):
    """`build(g, *values)` gives `expected`, both before the passes and after."""
    arrays = [tensor.numpy() for tensor in tensors]
    inputs = tuple(Value(Type(array.dtype.name, array.shape)) for array in arrays)
    graph = Graph(inputs, (build(GraphBuilder(), *inputs),))
    dtype = torch.float32 if expected.is_floating_point() else expected.dtype
    for version in (graph, run_passes(graph)):
        (result,) = interpreter.run(version, arrays)
        assert version.outputs[0].shape == expected.shape
        torch.testing.assert_close(
            torch.tensor(result.copy()), expected.to(dtype), rtol=1e-5, atol=2e-5, equal_nan=True
        )


INDEX = torch.tensor([[2, -1], [0, 1]])
WEIGHT, BIAS = random(6), random(6, 1)[:, 0]

# Each has a decomposition of x, which is [3, 6, 5], and what it should equal.
ON_ONE_TENSOR = {
    "floor_divide": (
        lambda g, x: elementwise.compute_in(g, "float32", elementwise.floor_divide, x, -0.25),
        lambda x: x // -0.25,
    ),
    "narrow remainder": (
        lambda g, x: elementwise.compute_in(g, "int8", elementwise.remainder, x, -2),
        lambda x: x.to(torch.int8) % -2,
    ),
    "power": (lambda g, x: elementwise.power(g, x, g.as_value(-0.5)), lambda x: x**-0.5),
    "logarithm": (lambda g, x: elementwise.logarithm(g, x, 10), torch.log10),
    "sign": (elementwise.sign, torch.sign),
    "compare": (lambda g, x: elementwise.compare(g, "ge", x, g.as_value(0.5)), lambda x: x >= 0.5),
    "clamp": (lambda g, x: elementwise.clamp(g, x, None, 0.5), lambda x: x.clamp(max=0.5)),
    "leaky_relu": (elementwise.leaky_relu, F.leaky_relu),
    "elu": (lambda g, x: elementwise.elu(g, x, 2, rate=0.5), lambda x: F.celu(x, 2)),
    "reduce": (
        lambda g, x: reductions.reduce(g, "max", x, (0, -1)),
        lambda x: x.amax((0, 2))[:, None],
    ),
    "find_extreme": (
        lambda g, x: reductions.find_extreme(g, "min", x, 1),
        lambda x: x.argmin(1)[..., None],
    ),
    "variance": (lambda g, x: reductions.variance(g, x, None, 1), lambda x: x.var()[None]),
    "vector_norm": (
        lambda g, x: reductions.vector_norm(g, x, -1, 3),
        lambda x: x.norm(3, -1, True),
    ),
    "cumsum": (lambda g, x: reductions.cumsum(g, x, 1), lambda x: x.cumsum(1)),
    "softmax": (lambda g, x: reductions.softmax(g, x, 0), lambda x: x.softmax(0)),
    "log_softmax": (
        lambda g, x: reductions.softmax(g, x, -2, log=True),
        lambda x: x.log_softmax(1),
    ),
    "layer_norm": (
        lambda g, x: norms.layer_norm(g, x, 2, 0.1),
        lambda x: F.layer_norm(x, (6, 5), eps=0.1),
    ),
    "rms_norm": (lambda g, x: norms.rms_norm(g, x, 1, 0.1), lambda x: F.rms_norm(x, (5,), eps=0.1)),
    "group_norm": (
        lambda g, x: norms.scale_and_shift(
            g, norms.group_norm(g, x, 2, 0.1), stored(WEIGHT), stored(BIAS), 1
        ),
        lambda x: F.group_norm(x, 2, WEIGHT.double(), BIAS.double(), 0.1),
    ),
    "batch_norm": (
        lambda g, x: norms.batch_norm(g, x, None, None, stored(BIAS), stored(WEIGHT.abs()), 0.1),
        lambda x: F.batch_norm(x, BIAS.double(), WEIGHT.abs().double(), eps=0.1),
    ),
    "take": (
        lambda g, x: indexing.take(g, x, {-2: stored(INDEX)}, wraps=True),
        lambda x: x[:, INDEX],
    ),
    "take apart": (
        lambda g, x: indexing.take(g, x, {0: stored(INDEX), 2: stored(INDEX[0])}, wraps=True),
        lambda x: x[INDEX, :, INDEX[0]],
    ),
    "take_along_axis": (
        lambda g, x: indexing.take_along_axis(g, x, 1, stored(INDEX[None]), wraps=True),
        lambda x: x.gather(1, INDEX[None] % 6),
    ),
    "put_where": (
        lambda g, x: indexing.put_where(g, x, 1, stored(WEIGHT > 0), g.as_value(7)),
        lambda x: x.masked_fill(WEIGHT[:, None] > 0, 7),
    ),
    "flip": (lambda g, x: shapes.flip(g, x, (0, -1)), lambda x: x.flip(0, -1)),
    "concat": (lambda g, x: shapes.concat(g, [x, x], -2), lambda x: torch.cat([x, x], -2)),
    "tile": (lambda g, x: shapes.tile(g, x, (2, 1, 3, 2)), lambda x: x.repeat(2, 1, 3, 2)),
    "assign_slice": (
        lambda g, x: shapes.assign_slice(g, x, g.slice(x, 1, 0, 2), -2, 3),
        lambda x: x.slice_scatter(x[:, :2], 1, 3, 5),
    ),
    "assign_slice with a step": (
        lambda g, x: shapes.assign_slice(g, x, g.slice(x, 1, 0, 2), 1, 1, 3),
        lambda x: x.slice_scatter(x[:, :2], 1, 1, None, 3),
    ),
    "pad_or_crop": (
        lambda g, x: shapes.pad_or_crop(g, x, (0, -1, 2), (1, 2, -3), 7),
        lambda x: F.pad(x, (2, -3, -1, 2, 0, 1), value=7),
    ),
    "arange": (
        lambda g, x: shapes.arange(g, 9, x.shape[1], -2, "int32"),
        lambda x: torch.arange(9, -3, -2).int(),
    ),
    "adaptive_pool": (
        lambda g, x: pooling.adaptive_pool(g, "mean", x, (3, 2)),
        lambda x: F.adaptive_avg_pool2d(x, (3, 2)),
    ),
}


@pytest.mark.parametrize("name", ON_ONE_TENSOR)
def test_decompositions_of_one_tensor(name):
    (build, reference), x = ON_ONE_TENSOR[name], random(3, 6, 5) * 2
    assert_builds(build, reference(x.double()), x)


@pytest.mark.parametrize("bound", [-9, -5, -1, 0, 3, 5, 9, 2**63 - 1])
def test_a_bound_of_a_slice_is_resolved_as_python_does(bound):
    assert shapes.resolve_bound(bound, 5) == slice(bound).indices(5)[1]


@pytest.mark.parametrize("a_shape", [(4,), (3, 4), (2, 1, 3, 4)])
@pytest.mark.parametrize("b_shape", [(4,), (4, 5), (6, 4, 5)])
def test_a_product_finds_its_shape(a_shape, b_shape):
    a, b = random(*a_shape), random(*b_shape)
    assert_builds(products.matmul, a.double() @ b.double(), a, b)


@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (2, -3), (2, 0)])
def test_gemm(alpha, beta):
    a, b, c = random(3, 4), random(4, 5), random(3, 1) + (0 if beta else torch.nan)
    expected = torch.addmm(c.double(), a.double(), b.double(), alpha=alpha, beta=beta)
    assert_builds(lambda g, a, c: products.gemm(g, a, stored(b), c, alpha, beta), expected, a, c)


def test_a_gated_sparse_product_is_stored_once_and_reads_no_padding():
    layout = bw.patterns.random((7, 7), (4, 3), 0.7, seed=0)
    values, gate = random(layout.nnz, 4, 3), torch.arange(layout.nnz) % 3 / 2
    weight, x = layout.unpack(values.double() * gate[:, None, None]), random(5, 7)
    values[layout.pack(torch.ones(7, 7)) == 0] = torch.nan

    def build(g, x):
        operands = layout, stored(values), stored(gate)
        first = products.sparse_linear(g, x, *operands)
        second = products.sparse_linear(g, first, *operands)
        assert first.operands[1] is second.operands[1]
        return second

    assert_builds(build, x.double() @ weight.T @ weight.T, x)


def window_of(axes):
    """With its options as PyTorch names them."""
    window = Window((3, 2)[:axes], (2, 1)[:axes], (1, 2)[:axes], (1, 2)[:axes])
    return window, {"stride": window.stride, "dilation": window.dilation, "padding": window.padding}


@pytest.mark.parametrize("axes", [1, 2])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_dense_convolution(axes, groups):
    window, options = window_of(axes)
    x, weight = random(2, 6, *(9, 8)[:axes]), random(6, 6 // groups, *window.kernel)
    convolve = getattr(F, f"conv{axes}d")
    expected = convolve(x.double(), weight.double(), BIAS.double(), groups=groups, **options)

    def build(g, x):
        operands = x, stored(weight), stored(BIAS)
        return convolution.convolve(g, *operands, window, tuple(expected.shape), groups)

    assert_builds(build, expected, x)


@pytest.mark.parametrize("axes", [1, 2])
@pytest.mark.parametrize("transposed", [False, True])
def test_sparse_convolution(axes, transposed):
    (window, options), layout = window_of(axes), bw.patterns.random((6, 5), (2, 3), 0.6, seed=0)
    x, values = random(2, 5, *(9, 8)[:axes]), random(layout.nnz, 2, 3, *window.kernel)
    taps = [layout.unpack(tap) for tap in values.double().flatten(3).unbind(3)]
    weight = torch.stack(taps, -1).unflatten(-1, window.kernel)
    convolve = getattr(F, f"conv_transpose{axes}d" if transposed else f"conv{axes}d")
    weight = weight.transpose(0, 1) if transposed else weight
    expected = convolve(x.double(), weight, BIAS.double(), **options)

    def build(g, x):
        operands = x, layout, stored(values), stored(BIAS)
        return convolution.convolve_sparse(g, *operands, window, tuple(expected.shape), transposed)

    assert_builds(build, expected, x)


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("with_padding", [False, True])
def test_pooling_reaches_as_far_as_its_shape_says(ceil_mode, with_padding):
    x, window = random(2, 3, 8, 7), Window((3, 3), (2, 2), (1, 1), (1, 1))
    largest = F.max_pool2d(x.double(), 3, 2, 1, ceil_mode=ceil_mode)
    shape = tuple(largest.shape)
    assert_builds(lambda g, x: pooling.max_pool(g, x, window, shape), largest, x)

    def average(g, x):
        pixels = pooling.count_pixels(g, x, window, shape, window.padding if with_padding else None)
        return pooling.average_pool(g, x, window, shape, pixels)

    assert_builds(average, F.avg_pool2d(x.double(), 3, 2, 1, ceil_mode, with_padding), x)


@pytest.mark.parametrize("head_size", [8, 300], ids=["kernel", "products"])
@pytest.mark.parametrize(
    "mask", [None, random(5, 7), random(5, 7) > 0], ids=["causal", "real", "bool"]
)
def test_dense_attention_with_shared_keys(head_size, mask):
    q, k, v = random(2, 4, 5, head_size), random(2, 2, 7, head_size), random(2, 2, 7, 3)
    causal = mask is None
    wide_mask = mask if causal or mask.dtype == torch.bool else mask.double()
    expected = F.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), wide_mask, is_causal=causal, enable_gqa=True
    )
    mask = None if causal else stored(mask)
    assert_builds(lambda g, *qkv: attention.attend(g, *qkv, mask, causal), expected, q, k, v)


def test_sparse_attention_and_its_log_sum_exp():
    x, keep = random(1, 2, 20, 4), torch.arange(20)[None] % 3 != 1
    op = Attention(0.3, pattern=bw.masks.causal(20, block=16))
    visible = torch.ones(20, 20, dtype=torch.bool).tril() & keep
    scores = (x.double() @ x.double().mT * 0.3).masked_fill(~visible, -torch.inf)

    def attend(g, x, keep):
        return attention.attend_sparse(g, op, x, x, x, keep)

    assert_builds(lambda *args: attend(*args)[0], scores.softmax(-1) @ x.double(), x, keep)
    assert_builds(lambda *args: attend(*args)[1], scores.logsumexp(-1), x, keep)


def test_one_graph_serves_any_size():
    g, x = GraphBuilder(), Value(Type("float32", (size_named("batch"), size_named("length"))))
    start = shapes.resolve_bound(-3, x.shape[1])
    graph = Graph((x,), (reductions.variance(g, g.slice(x, 1, start, x.shape[1] - start), 1, 1),))
    for batch, length in ((1, 2), (4, 9)):
        array = random(batch, length).numpy()
        (result,) = interpreter.run(graph.bind_sizes({"batch": batch, "length": length}), [array])
        expected = array[:, -3:].astype(float).var(1, ddof=1, keepdims=True)
        np.testing.assert_allclose(result, expected, rtol=1e-5)


WIDE = Window((33, 33), (1, 1), (1, 1), (0, 0))
REFUSALS = {
    "over 1024 places": lambda g, x: pooling.max_pool(g, x, WIDE, (1, 1, 1, 1)),
    "output's size varies": lambda g, x: pooling.adaptive_pool(g, "max", x, (size_named("n"),)),
    "multiplies integers": lambda g, x: products.matmul(g, x, g.cast(x, "int32")),
    "depends on the data": lambda g, x: indexing.take(g, x, {0: g.cast(x, "bool")}, wraps=True),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_what_cannot_be_built_says_why(cause):
    with pytest.raises(UnsupportedError, match=cause):
        REFUSALS[cause](GraphBuilder(), Value(Type("float32", (1, 1, 33, 33))))


def test_building_imports_no_pytorch():
    script = """
import importlib, pkgutil, sys
from blockwright.program import build
for module in pkgutil.iter_modules(build.__path__):
    importlib.import_module(f"{build.__name__}.{module.name}")
g = build.builder.GraphBuilder()
assert build.elementwise.rsqrt(g, g.as_value(4.0)).array == 0.5
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
