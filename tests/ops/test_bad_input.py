import numpy as np
import pytest
import torch

import blockwright as bw
from blockwright.ops import library

LAYOUT = bw.Layout([[1, 0, 1], [0, 1, 1]], (4, 2))


def good():
    return {
        "x": torch.ones(3, 6),
        "values": torch.ones(4, 4, 2),
        "layout": LAYOUT,
        "bias": torch.ones(8),
    }


def sparse():
    return torch.ones(3, 6).to_sparse()


def nested():
    return torch.nested.nested_tensor([torch.ones(2, 6)])


@pytest.mark.filterwarnings("ignore:.*(nested|[sS]parse)")
@pytest.mark.parametrize("route", ["direct", "gradients", "dispatcher"])
@pytest.mark.parametrize(
    ("name", "wrong", "error", "message"),
    [
        ("x", torch.ones(3, 5), ValueError, r"x has shape \(3, 5\).* must be 6"),
        ("x", torch.tensor(1.0), ValueError, r"x has shape \(\)"),
        ("x", torch.ones(3, 6, dtype=torch.int64), TypeError, "x has dtype torch.int64"),
        ("x", torch.ones(3, 6).double(), TypeError, "values has dtype torch.float32 but x has"),
        ("x", np.ones((3, 6)), TypeError, "x must be a tensor, got ndarray"),
        ("x", torch.ones(3, 6, device="meta"), ValueError, "values is on cpu but x is on meta"),
        ("x", sparse, TypeError, "x must be an ordinary dense tensor"),
        ("x", lambda: torch.ones(3, 6).to_sparse_csr(), TypeError, "layout torch.sparse_csr"),
        ("x", lambda: torch.ones(3, 6).to_mkldnn(), TypeError, "x must be an ordinary dense"),
        ("x", nested, TypeError, "x must be an ordinary dense tensor, got a nested"),
        ("values", torch.ones(3, 4, 2), ValueError, r"values has shape \(3, 4, 2\).* \(4, 4, 2\)"),
        ("values", torch.ones(4, 2, 4), ValueError, r"values has shape \(4, 2, 4\)"),
        ("values", torch.ones(8, 6), ValueError, r"values has shape \(8, 6\)"),
        ("values", torch.ones(4, 4, 2, device="meta"), ValueError, "values is on meta"),
        ("values", nested, TypeError, "values must be an ordinary dense tensor"),
        ("bias", nested, TypeError, "bias must be an ordinary dense tensor"),
        ("values", None, TypeError, "values must be a tensor, got NoneType"),
        ("layout", "dense", TypeError, "layout must be a blockwright.Layout, got str"),
        ("bias", torch.ones(7), ValueError, r"bias has shape \(7,\).* \(8,\)"),
        ("bias", torch.ones(8).half(), TypeError, "bias has dtype torch.float16"),
        ("bias", True, TypeError, "bias must be a tensor, got bool"),
        ("gate", torch.ones(5), ValueError, r"gate has shape \(5,\).* \(4,\)"),
        ("gate", torch.ones(4, dtype=torch.cfloat), TypeError, "gate has dtype torch.complex64"),
        ("gate", torch.ones(4, device="meta"), ValueError, "gate is on meta"),
        ("activation", "tanh", ValueError, "activation must be one of .* got 'tanh'"),
        ("activation", ["relu"], ValueError, "activation must be one of"),
    ],
)
def test_a_wrong_argument_is_named(route, name, wrong, error, message):
    arguments = good()
    arguments["values"].requires_grad_(route == "gradients")
    bw.linear(**arguments)  # What passed before must not let this through.
    arguments[name] = wrong() if callable(wrong) else wrong
    # Any function mode, such as this one, sends calls through the dispatcher.
    mode = torch.device("cpu") if route == "dispatcher" else torch.enable_grad()
    with mode, pytest.raises(error, match=message):
        bw.linear(**arguments)


@pytest.mark.parametrize(
    ("a", "b", "error", "message"),
    [
        (torch.ones(8, 3), torch.ones(6, 4), ValueError, r"needs \(8, k\) and \(6, k\)"),
        (torch.ones(7, 3), torch.ones(6, 3), ValueError, r"a has shape \(7, 3\)"),
        (torch.ones(8), torch.ones(6), ValueError, r"a has shape \(8,\)"),
        (torch.ones(8, 3), torch.ones(6, 3).half(), TypeError, "b has dtype torch.float16"),
        (torch.ones(8, 3), None, TypeError, "b must be a tensor"),
    ],
)
def test_wrong_factors_are_named(a, b, error, message):
    with pytest.raises(error, match=message):
        bw.sampled_matmul(a, b, LAYOUT)


@pytest.mark.parametrize(
    ("row_starts", "block_cols", "message"),
    [
        ([0, 2, 4], [0, 3, 1, 2], r"block_cols\[1\] is 3"),
        ([0, 2, 4], [-1, 2, 1, 2], r"block_cols\[0\] is -1"),
        ([0, 2, 9], [0, 2, 1, 2], r"row_starts\[2\] is 9"),
        ([0, 4, 2], [0, 2, 1, 2], "row_starts must rise"),
        ([0, 2, 4], [2, 0, 1, 2], "block_cols must rise"),
    ],
)
def test_indices_are_checked_even_if_they_change_unnoticed(row_starts, block_cols, message):
    indices = [index.clone() for index in LAYOUT._index_tensors]
    calls = (
        lambda: library.linear(
            torch.ones(6), torch.ones(4, 4, 2), *indices, (8, 6), None, None, None
        ),
        lambda: library.transposed_linear(
            torch.ones(8), torch.ones(4, 4, 2), *indices, (8, 6), None
        ),
        lambda: library.sampled_matmul(torch.ones(8, 1), torch.ones(6, 1), *indices, (4, 2), None),
    )
    for call in calls:
        call()
    indices[0].numpy()[:], indices[1].numpy()[:] = row_starts, block_cols
    for call in calls:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("name", ["x", "values", "bias"])
@pytest.mark.parametrize("size", [0, 20])
def test_a_storage_that_was_shrunk_is_not_read(name, size):
    arguments = good()
    bw.linear(**arguments)
    arguments[name].untyped_storage().resize_(size)
    with pytest.raises(ValueError, match="shrunk or freed"):
        bw.linear(**arguments)
