import pickle
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from guards import guarded, guarded_scratch, poisoned
from hypothesis import given, settings
from hypothesis import strategies as st
from layout_cases import normal, reference_pack
from references import ACTIVATIONS, assert_close

import blockwright as bw
from blockwright.cpu import packed
from blockwright.cpu.common.backend import NUMPY, this_machine
from blockwright.cpu.sparse import launch
from blockwright.jit import target
from blockwright.jit.scalars import f32

STORAGES = ["float32", "float16", "bfloat16", "int8"]


def rounded(weight, storage):
    if storage != "int8":
        return weight.astype(ml_dtypes.bfloat16 if storage == "bfloat16" else storage).astype(float)
    scales = abs(weight).max(axis=1, keepdims=True, initial=0) / 127
    return np.rint(weight / np.where(scales, scales, 1)) * scales.astype(float)


@pytest.mark.parametrize(
    ("isa", "storage", "block", "activation"),
    [
        *(("avx2", storage, block, None) for storage in STORAGES for block in (None, (16, 1))),
        ("avx2", "int8", None, "gelu"),
        ("avx2", "int8", (2, 3), "relu"),
        ("avx2", "float16", (32, 32), "silu"),
        ("avx512", "int8", (16, 4), None),
        ("neon", "int8", None, "relu"),
        ("generic", "float16", (12, 5), None),
    ],
)
@settings(derandomize=True, max_examples=20, deadline=None, database=None)
@given(
    shape=st.sampled_from([(35, 131), (160, 256), (147, 131), (1, 8)]),
    rows=st.sampled_from([1, 7, 60]),
    has_bias=st.booleans(),
    at_end=st.booleans(),
)
def test_the_product_equals_float64_with_the_rounded_weights(
    isa, storage, block, activation, shape, rows, has_bias, at_end
):
    weight, layout = normal(*shape).astype("f"), None
    weight[0] = 0
    given_weight = weight
    if block:
        layout = bw.patterns.random(shape, block, 0.6, seed=0)
        given_weight = reference_pack(layout, weight, padding=np.nan)
        weight = layout.unpack(layout.pack(weight))
    bias = normal(shape[0], seed=1).astype("f") * has_bias
    x = guarded(normal(rows, shape[1], seed=2).astype("f"), at_end=at_end, gap=3)
    with (
        mock.patch.object(packed, "aligned_empty", lambda *args: poisoned(*args, at_end=at_end)),
        mock.patch.object(NUMPY, "empty", lambda shape, like: poisoned(shape, "f", at_end=at_end)),
        mock.patch.object(target, "current", return_value=target.for_this_cpu(isa)),
        guarded_scratch(at_end=at_end),
    ):
        layer = bw.PackedLinear(
            given_weight,
            bias if has_bias else None,
            layout=layout,
            storage=storage,
            activation=activation,
        )
        y = layer(x)
    weight = rounded(weight, storage)
    np.testing.assert_allclose(
        layer.unpack(), layout.pack(weight) if block else weight, rtol=2**-23
    )
    assert_close(
        y, ACTIVATIONS[activation](x @ weight.T + bias), abs(x) @ abs(weight).T + abs(bias)
    )


@pytest.mark.parametrize(("storage", "size"), [*zip(STORAGES, [4, 2, 2, 1], strict=True)])
def test_size_independence_and_pickling(storage, size):
    weight, x = normal(2048, 1024).astype("f"), normal(2, 3, 1024).astype("f")
    layer = bw.PackedLinear(weight, storage=storage)
    assert size <= layer.nbytes / weight.size < size + 0.01
    np.testing.assert_allclose(layer.unpack(), rounded(weight, storage), rtol=2**-23)
    y = layer(x)
    weight[:] = 0
    copy = pickle.loads(pickle.dumps(layer))
    del layer
    assert (copy.shape, copy.storage) == ((2048, 1024), storage)
    assert (copy(np.asfortranarray(x)) == y).all()


def test_a_long_inner_dimension_keeps_the_epilogue():
    weight, x, bias = normal(4, 60_000), normal(48, 60_000).astype("f"), np.arange(4.0)
    layer = bw.PackedLinear(weight, bias, storage="int8", activation="relu")
    weight = layer.unpack().astype(float)
    assert_close(layer(x), np.maximum(x @ weight.T + bias, 0), abs(x) @ abs(weight).T)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (5, 5)])
@pytest.mark.parametrize("batch", [(), (0,), (1,), (3,), (2, 0), (0, 2), (2, 3), (2, 50)])
def test_empty_dimensions(shape, batch):
    y = bw.PackedLinear(np.ones(shape), np.ones(shape[0]), storage="int8")(
        np.zeros((*batch, shape[1]), "f")
    )
    np.testing.assert_array_equal(y, np.ones((*batch, shape[0]), "f"), strict=True)


@pytest.mark.parametrize("rows", [1, 500])
def test_scratch_is_bounded_whatever_the_size(rows):
    outs, ins = 2**22, 1024
    call = launch.SparseCall(packed.dense_layout(outs, ins), f32, rows, ins, outs)
    assert launch.forward(call, None, this_machine(2)).scratch_bytes < 16 << 20


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weight": np.ones(4)}, ValueError, r"must be \[out, in\]"),
        ({"weight": np.ones((4, 4), complex)}, TypeError, "must be real"),
        ({"bias": np.ones(3)}, ValueError, r"bias has shape \(3,\)"),
        ({"storage": "int4"}, ValueError, "storage must be one of .* got 'int4'"),
        ({"activation": "tanh"}, ValueError, "activation must be one of"),
        ({"layout": bw.patterns.dense((4, 4), 2)}, ValueError, r"values has shape \(4, 4\)"),
        ({"layout": 3}, TypeError, "layout must be a blockwright.Layout"),
        (
            {"weight": np.full((4, 4), 1e6), "storage": "float16"},
            ValueError,
            "too large for float16",
        ),
        *(
            ({"weight": np.full((4, 4), 1e300), "storage": storage}, ValueError, "too large for")
            for storage in STORAGES
        ),
        ({"bias": np.full(4, 1e300)}, ValueError, "a bias of .* too large for float32"),
        ({"weight": np.full((4, 4), np.nan), "storage": "int8"}, ValueError, "NaN or infinity"),
    ],
)
def test_a_bad_weight_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        bw.PackedLinear(**{"weight": np.ones((4, 4))} | arguments)


def test_a_bad_input_is_named():
    layer = bw.PackedLinear(np.ones((4, 6)))
    with pytest.raises(TypeError, match="x has dtype float64, but a packed weight takes float32"):
        layer(np.ones(6))
    with pytest.raises(ValueError, match="last dimension must be 6"):
        layer(np.ones(4, "f"))
