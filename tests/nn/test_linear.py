import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from nn_helpers import assert_matches, is_input_major, matrix, pattern, reference, sparse_layer
from torch import nn
from torch.nn.utils import parametrize

import blockwright as bw
from blockwright.nn.dense import dense_weight


@pytest.fixture
def x():
    return torch.randn(3, 15)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    block=st.sampled_from([(16, 1), (4, 2)]),
    density=st.sampled_from([0.0, 0.3, 1.0]),
    leading=st.sampled_from([(), (0,), (3,), (2, 3)]),
    bias=st.booleans(),
)
def test_output_and_gradients_equal_those_of_the_masked_dense_layer(
    shape, block, density, leading, bias
):
    layout = pattern(0, density, shape, block)
    dense = nn.Linear(shape[1], shape[0], bias)
    layer = bw.nn.Linear.from_dense(dense, layout)
    with torch.no_grad():
        dense.double().weight.copy_(layout.unpack(layout.pack(dense.weight)))
    x = torch.randn(*leading, shape[1], requires_grad=True)
    x64 = x.detach().double().requires_grad_()
    y, y64 = layer(x), dense(x64)
    y.square().sum().backward()
    y64.square().sum().backward()
    assert_matches(y, y64)
    assert_matches(x.grad, x64.grad)
    assert_matches(layer.values.grad, layout.pack(dense.weight.grad))
    if bias:
        assert_matches(layer.bias.grad, dense.bias.grad)


def test_activation_and_gate(x):
    layer = sparse_layer(activation="silu")
    gate = torch.randn(layer.layout.nnz).relu()
    weight = layer.layout.unpack((layer.values * gate[:, None, None]).double())
    assert_matches(layer(x, gate), F.silu(F.linear(x.double(), weight, layer.bias.double())))


def test_from_dense_takes_conv1d_and_copies(x):
    from transformers.pytorch_utils import Conv1D

    conv = Conv1D(22, 15).eval()
    conv.weight.requires_grad_(False)
    random_state = torch.get_rng_state()
    layer = bw.nn.Linear.from_dense(conv, pattern(density=1.0))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert layer.bias.data_ptr() != conv.bias.data_ptr()
    assert (layer.training, layer.values.requires_grad) == (False, False)
    assert layer.bias.requires_grad
    assert_matches(layer(x), conv.double()(x.double()))
    assert dense_weight(conv).data_ptr() == conv.weight.data_ptr()
    assert dense_weight(nn.Conv1d(2, 2, 1)) is None
    assert dense_weight(layer) is None


def test_a_layer_from_a_plain_tensor_is_trainable():
    assert bw.nn.Linear.from_weight(torch.ones(22, 15), None, pattern()).values.requires_grad


def test_to_dense(x):
    layer = sparse_layer()
    dense = layer.to_dense()
    assert type(dense) is nn.Linear
    assert torch.equal(dense.weight.double(), matrix(layer))
    assert_matches(dense(x), reference(layer, x))
    with pytest.raises(ValueError, match="activation 'relu'"):
        sparse_layer(activation="relu").to_dense()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: bw.nn.Linear(22, 15, pattern()), ValueError, r"\(22, 15\).*\(15, 22\)"),
        (lambda: bw.nn.Linear(15, 22, torch.ones(2)), TypeError, "Layout, got Tensor"),
        (lambda: sparse_layer(activation="tanh"), ValueError, "'tanh'"),
        (lambda: sparse_layer(dtype=torch.int8), TypeError, "torch.int8"),
        (lambda: bw.nn.Linear.from_dense(nn.ReLU(), pattern()), TypeError, "ReLU"),
        (lambda: bw.nn.Linear.from_weight([1.0], None, pattern()), TypeError, "got list"),
        (lambda: bw.nn.Linear.from_weight(torch.ones(3), None, pattern()), ValueError, r"\(3,\)"),
        (
            lambda: bw.nn.Linear.from_weight(torch.ones(22, 15), torch.ones(3), pattern()),
            ValueError,
            r"bias.*\(22,\).*\(3,\)",
        ),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def through_torch_save(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "convert",
    [
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        through_torch_save,
        lambda layer: layer.double().float(),
        lambda layer: layer.type(torch.float64).type(torch.float32),
        lambda layer: layer.share_memory(),
    ],
)
def test_copies_and_conversions_keep_the_output_and_the_strides(convert, x):
    layer = sparse_layer(activation="gelu")
    expected = layer(x)
    converted = convert(layer)
    assert torch.equal(converted(x), expected)
    assert converted.layout == pattern()
    assert converted.block_cols.dtype == torch.int32
    assert is_input_major(converted.values)


def built_under_meta():
    with torch.device("meta"):
        return sparse_layer()


@pytest.mark.parametrize(
    "make",
    [
        built_under_meta,
        lambda: sparse_layer().to("meta"),
        lambda: copy.deepcopy(sparse_layer(device="meta")),
    ],
)
def test_the_layout_survives_the_meta_device(make, x):
    layer = make()
    assert layer.block_cols.is_meta
    assert layer.layout == pattern()
    layer.to_empty(device="cpu").reset_parameters()
    assert layer.block_cols.tolist() == pattern().block_cols.tolist()
    assert is_input_major(layer.values)
    assert_matches(layer(x), reference(layer, x))


def test_inference_mode(x):
    with torch.inference_mode():
        layer = sparse_layer().double().float()
        for module in (layer, copy.deepcopy(layer)):
            module.load_state_dict(sparse_layer(pattern(1, 0.3)).state_dict())
            assert_matches(module(x), reference(module, x))
    trainable = sparse_layer()
    with torch.inference_mode():
        bw.set_layout(trainable, pattern(1, 0.3))
        trainable(x)
    trainable(x).sum().backward()
    assert trainable.values.grad.shape == trainable.values.shape


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_the_buffers_are_the_truth_about_the_pattern(in_place, copied, x):
    layer, other = sparse_layer(), sparse_layer(pattern(1))
    layer(x)
    for name in ("row_starts", "block_cols"):
        if in_place:
            getattr(layer, name).copy_(getattr(other, name))
        else:
            setattr(layer, name, getattr(other, name))
    layer = copy.deepcopy(layer) if copied else layer
    weight = other.layout.unpack(layer.values.double())
    assert_matches(layer(x), F.linear(x.double(), weight, layer.bias.double()))
    assert layer.layout == other.layout


def test_an_index_out_of_range_is_refused(x):
    layer = sparse_layer()
    layer(x)
    layer.block_cols[0] = 99
    with pytest.raises(ValueError, match=r"block_cols\[0\] is 99"):
        layer(x)


def test_functional_call_uses_the_given_pattern_and_leaves_no_trace(x):
    layer, other = sparse_layer(), sparse_layer(pattern(1, 0.3))
    before = layer(x)
    assert torch.equal(torch.func.functional_call(layer, other.state_dict(), x), other(x))
    assert torch.equal(layer(x), before)


def test_the_bias_can_be_parametrised(x):
    layer = sparse_layer()
    expected = F.linear(x.double(), matrix(layer), layer.bias.double().relu())
    parametrize.register_parametrization(layer, "bias", nn.ReLU())
    assert_matches(layer(x), expected)


def test_a_warm_call_does_not_read_the_indices(x, monkeypatch):
    layer = copy.deepcopy(sparse_layer())
    expected = layer(x)
    monkeypatch.setattr(bw.nn.Linear, "_read_indices", None)
    assert torch.equal(layer(x), expected)


def test_repr():
    assert repr(sparse_layer(activation="relu")) == (
        "Linear(in_features=15, out_features=22, bias=True, block=(4, 2), density=0.5, "
        "activation='relu')"
    )
