"""A call that follows one just like it takes a shortcut, which must notice every difference."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch_references import dense_linear

import blockwright as bw
from blockwright.ops import library, repeat


@pytest.fixture
def call():
    """The arguments of a call that has just been made."""
    layout = bw.patterns.random((16, 8), (8, 1), 0.7, seed=0)
    arguments = {
        "x": torch.randn(8, 8),
        "values": layout.pack(torch.randn(16, 8)),
        "layout": layout,
        "bias": torch.randn(16),
        "activation": None,
    }
    first = bw.linear(**arguments)
    x, values, _, bias, _ = arguments.values()
    assert layout._derived[repeat.RepeatedLinear].matches(None, x, values, bias)
    assert torch.equal(bw.linear(**arguments), first)
    return arguments


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("x", lambda x: x + 1),
        ("x", lambda x: x.T),
        ("x", lambda x: x[:5]),
        ("x", lambda x: x[None]),
        ("x", lambda x: torch.cat([x, x + 1])[8:]),
        ("x", torch._neg_view),
        ("x", lambda x: x.requires_grad_()),
        ("values", lambda values: values.requires_grad_()),
        ("bias", lambda bias: None),
        ("bias", lambda bias: bias[:1].expand(16)),
        ("activation", lambda _: "relu"),
    ],
)
def test_a_changed_argument(call, name, change):
    call[name] = change(call[name])
    y, expected = bw.linear(**call), dense_linear(**call)
    assert_close(y, expected.float())
    assert y.requires_grad == expected.requires_grad


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("leading", [(), (5,), (2, 1, 3)])
def test_repeated_training_steps_whatever_came_before(call, activation, leading):
    call |= {"x": torch.randn(*leading, 8), "activation": activation}
    plain = torch.randn(*leading, 16)
    for names, dy, second_order in [
        (("x", "values", "bias"), plain, False),
        (("x", "values", "bias"), plain, True),
        (("x", "values", "bias"), torch.randn(*leading, 32)[..., ::2], False),
        (("values",), plain, False),
        (("x",), plain, False),
        (("bias",), plain, False),
    ]:
        for name in ("x", "values", "bias"):
            call[name].requires_grad_(name in names)
        leaves = [call[name] for name in names]
        expected = torch.autograd.grad(dense_linear(**call), leaves, dy.double())
        for _ in range(3):
            grads = torch.autograd.grad(bw.linear(**call), leaves, dy, create_graph=second_order)
            assert_close(grads, expected)
            assert grads[0].requires_grad == second_order
    assert repeat.RepeatedBackward in call["layout"]._derived


def test_gradients_switched_back_on(call):
    call["values"].requires_grad_()
    with torch.no_grad():
        bw.linear(**call)
    assert bw.linear(**call).requires_grad


def test_autocast_inference_mode_and_transforms(call):
    with torch.autocast("cpu"):
        assert bw.linear(**call).dtype == torch.bfloat16
    with torch.inference_mode():
        assert all(bw.linear(**call).is_inference() for _ in range(2))
    assert not bw.linear(**call).is_inference()
    x = call.pop("x")
    expected = bw.linear(x, **call)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(bw.linear(forward_ad.make_dual(x, x), **call)).tangent
    assert_close(tangent + call["bias"], expected)
    assert_close(torch.vmap(lambda x: bw.linear(x, **call))(x[None])[0], expected)


@pytest.mark.parametrize("base", [TorchDispatchMode, TorchFunctionMode])
def test_modes_see_the_operator(call, base):
    seen = []

    def note(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **kwargs or {})

    hook = "__torch_dispatch__" if base is TorchDispatchMode else "__torch_function__"
    with type("Watcher", (base,), {hook: note})():
        bw.linear(**call)
    assert library.linear in seen
