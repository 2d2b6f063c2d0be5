"""Holding a sparse convolution against PyTorch's in float64."""

import torch
from attention_reference import assert_all_close
from hypothesis import strategies as st

import blockwright as bw


@st.composite
def convolutions(draw, blocks, dtype=torch.float32, most=9):
    """A layer with NaN in its padding, and an input for it."""
    axes, transposed = draw(st.integers(1, 3)), draw(st.booleans())

    def per_axis(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(axes))

    kernel, stride, dilation = per_axis(1, 4 - axes // 2), per_axis(1, 3), per_axis(1, 2)
    padding, spare = per_axis(0, 3), per_axis(0, most // axes)
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    options = {"stride": stride, "dilation": dilation, "padding": padding}
    least = [max(r - 2 * p, 1) for r, p in zip(reach, padding, strict=True)]
    if transposed:
        options["output_padding"] = tuple(draw(st.integers(0, step - 1)) for step in stride)
        least = [
            1 + max(-(-(2 * p + 1 - r) // s), 0)
            for r, p, s in zip(reach, padding, stride, strict=True)
        ]
    block = draw(st.sampled_from(blocks))
    shape = draw(st.integers(1, 2 * block[0] + 3)), draw(st.integers(1, 2 * block[1] + 11))
    torch.manual_seed(draw(st.integers(0, 9)))
    layout = bw.patterns.random(shape, block, draw(st.sampled_from([0.5, 1])), seed=0)
    cls = getattr(bw.nn, f"Conv{'Transpose' * transposed}{axes}d")
    layer = cls(*shape[::-1], kernel, layout, **options, bias=draw(st.booleans()), dtype=dtype)
    layer.values.detach()[layer._pack_weight(torch.ones(*shape, layer._taps)) == 0] = torch.nan
    x = torch.randn(draw(st.integers(1, 3)), *map(sum, zip(least, spare, strict=True)), shape[1])
    x = x.movedim(-1, 1).to(dtype)
    return layer, (x.contiguous() if draw(st.booleans()) else x).requires_grad_()


def check(layer, x, place_grad=lambda grad: grad):
    dense, wide = layer.to_dense().double(), x.detach().double().requires_grad_()
    y, wanted = layer(x), dense(wide)
    grad = place_grad(torch.randn(y.shape).to(y.dtype))
    grads = torch.autograd.grad(y, [x, *layer.parameters()], grad)
    dx, weight, *bias = torch.autograd.grad(wanted, [wide, *dense.parameters()], grad.double())
    weight = (weight.transpose(0, 1) if layer.transposed else weight).flatten(2)
    assert_all_close([y, *grads], [wanted, dx, layer._pack_weight(weight), *bias], x.dtype)
