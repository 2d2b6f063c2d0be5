import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch_references import with_gradients

import blockwright as bw

SHAPES = [
    ((5, 4), (4, 3)),
    ((2, 5, 4), (4, 3)),
    ((2, 1, 5, 4), (3, 4, 2)),
    ((4,), (2, 4, 3)),
    ((5, 4), (4,)),
    ((4,), (4,)),
]


def leaves(shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return tuple(torch.randn(shape).to(dtype).requires_grad_() for shape in shapes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shapes", [*SHAPES, ((5, 0), (0, 3)), ((0, 5, 4), (4, 3))], ids=str)
def test_values_and_gradients_equal_float64(shapes, dtype):
    # Small integers, so that every dtype holds every sum exactly.
    a, b = operands = [t.detach().round().requires_grad_() for t in leaves(shapes, dtype)]
    expected = with_gradients((2 * a.double() @ b.double()).to(dtype), operands)
    assert_close(with_gradients(bw.matmul(a, b, alpha=2), operands), expected, rtol=0, atol=0)
    assert torch.equal(bw.matmul(a.detach(), b.detach(), alpha=2), expected[0])


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_every_kind_of_derivative(shapes):
    def product(a, b):
        return bw.matmul(a, b, alpha=-0.5)

    assert gradcheck(product, leaves(shapes), fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(product, leaves(shapes), fast_mode=True)


def test_nested_transforms():
    (a,) = leaves([(3, 3)])
    ours, theirs = (
        torch.func.jacfwd(torch.func.jacfwd(lambda a, f=f: f(a, a)))(a)
        for f in (bw.matmul, torch.matmul)
    )
    assert_close(ours, theirs)
    assert_close(torch.vmap(bw.matmul)(a, a), (a * a).sum(1))


def test_opcheck_compile_and_autocast():
    a, b = operands = leaves(SHAPES[2], torch.float32)
    expected = with_gradients(a @ b, operands)
    compiled = torch.compile(lambda a, b: bw.matmul(a, b), fullgraph=True, backend="aot_eager")
    assert_close(with_gradients(compiled(a, b), operands), expected)
    assert set(
        torch.library.opcheck(torch.ops.blockwright.matmul.default, (a, b, 2.0)).values()
    ) == {"SUCCESS"}
    with torch.autocast("cpu"):
        assert_close(bw.matmul(a, b), a @ b)


@pytest.mark.parametrize("compiled", [False, True])
def test_out(compiled):
    product = (
        torch.compile(lambda *a, **k: bw.matmul(*a, **k), fullgraph=True, backend="aot_eager")
        if compiled
        else bw.matmul
    )
    a, b, out = torch.randn(5, 4), torch.randn(3, 4).T, torch.full((3, 5), torch.nan).T
    assert product(a, b, out=out) is out
    assert_close(out, a @ b)
    assert_close(
        product(a, torch._neg_view(b) if not compiled else -b, out=out, alpha=2, beta=3), a @ b
    )


@pytest.mark.parametrize(("dtype", "big"), [(torch.bfloat16, 256), (torch.float16, 2048)])
def test_out_is_added_before_rounding_on_every_route(dtype, big):
    def product():
        a, b = torch.ones(1, 2, dtype=dtype), torch.tensor([[big], [1]], dtype=dtype)
        return bw.matmul(a, b, out=torch.full((1, 1), big, dtype=dtype), beta=-1)

    assert product() == 1
    assert torch.compile(product, fullgraph=True, backend="aot_eager")() == 1
    with torch.autocast("cpu"):
        assert product() == 1


def test_writing_to_out_is_seen_by_autograd():
    weight, out = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    loss = (weight * out).sum()
    bw.matmul(torch.ones(2, 2), torch.ones(2, 2), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_bad_tensors_are_named():
    ones = torch.ones(4, 4)
    with torch.inference_mode():
        frozen = torch.ones(4, 4)
    shrunk = torch.ones(4, 4)
    shrunk.untyped_storage().resize_(8)
    for changes, error, message in [
        ({"b": ones.numpy()}, TypeError, "b must be a tensor, got ndarray"),
        ({"b": ones.half()}, TypeError, "b has dtype torch.float16"),
        ({"b": ones[:3].requires_grad_()}, ValueError, r"b has \(3, 4\)"),
        ({"b": ones.to("meta")}, ValueError, "b is on meta"),
        ({"b": shrunk}, ValueError, "shrunk or freed"),
        ({"out": torch.ones(4).expand(4, 4)}, ValueError, "may overlap"),
        ({"out": frozen}, ValueError, "read-only"),
        ({"out": torch.ones(4, 4, requires_grad=True)}, ValueError, "cannot record gradients"),
    ]:
        with pytest.raises(error, match=message):
            bw.matmul(**{"a": ones, "b": ones} | changes)


def test_a_packed_weight_takes_tensors_but_gives_no_gradients():
    dense, x = torch.nn.Linear(20, 200), torch.randn(3, 4, 20)
    layer = bw.PackedLinear(dense.weight, dense.bias, storage=torch.float32, activation="relu")
    expected = dense(x).relu().detach()
    assert_close(layer(x), expected)
    assert_close(torch.compile(lambda x: layer(x) + 1, backend="aot_eager")(x), expected + 1)
    with pytest.raises(ValueError, match="no gradients"):
        layer(x.requires_grad_())


@pytest.mark.parametrize("shape", [(2, 0, 4), (0, 2, 4), (2, 3, 0), (0,)])
def test_a_packed_weight_takes_empty_tensors(shape):
    layer = bw.PackedLinear(torch.ones(5, shape[-1]), torch.ones(5))
    assert torch.equal(layer(torch.ones(shape)), torch.ones(*shape[:-1], 5))


def test_a_repeated_call_still_notices_what_has_changed():
    a, b, out = torch.randn(3, 8, 8).unbind()
    wanted = a @ b
    for _ in range(2):
        version = out._version
        torch.testing.assert_close(bw.matmul(a, b, out=out), wanted)
        assert out._version > version
    torch.testing.assert_close(bw.matmul(a, b, out=out, alpha=2.0), 2 * wanted)
    bw.matmul(a, b, out=out)
    torch.testing.assert_close(bw.matmul(aliased := a.clone(), b, out=aliased.view(8, 8)), wanted)
    with torch.inference_mode():
        frozen = torch.empty(8, 8)
        bw.matmul(a, b, out=out)
    with torch.no_grad(), pytest.raises(ValueError, match="inference tensor"):
        bw.matmul(a, b, out=frozen)
    for _ in range(2):
        torch.testing.assert_close(bw.matmul(a, b), wanted)
    torch.testing.assert_close(bw.matmul(a.T, b), a.T @ b)
    bw.matmul(a, b)
    assert bw.matmul(a.clone().requires_grad_(), b).requires_grad
    (shrunk := a.clone()).untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="shrunk"):
        bw.matmul(shrunk, b)
