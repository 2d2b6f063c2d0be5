"""The registered operators, which are each other's gradients, and the direct call past them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from blockwright.cpu.common.checks import check_bias
from blockwright.interop import compat
from blockwright.interop.indices import layout_of
from blockwright.layout.geometry import as_block
from blockwright.layout.window import Window
from blockwright.ops import checks, devices, eager, library
from blockwright.ops.conv import on_cpu
from blockwright.ops.conv.chunks import ConvSpec, empty_like_images
from blockwright.ops.on_cpu import detach_checked, empty_values

_Operator = Callable[..., Tensor]
_MATRIX = "Tensor row_starts, Tensor block_cols, SymInt[] shape, int[] window, bool transposed"

convolve = library.define(
    f"convolve(Tensor x, Tensor values, Tensor? bias, {_MATRIX}, SymInt[] size, bool backward)"
    " -> Tensor"
)
sampled_convolve = library.define(
    f"sampled_convolve(Tensor dy, Tensor x, {_MATRIX}, SymInt[] block) -> Tensor"
)


def _check_images(name: str, images: Tensor, window: Window, channels: int) -> None:
    if images.dim() != len(window.kernel) + 2 or images.shape[1] != channels:
        raise ValueError(
            f"{name} has shape {tuple(images.shape)}, but needs [batch, {channels}] "
            f"and then {len(window.kernel)} more dimensions"
        )


def _kernels(operand: Tensor) -> Any:
    return devices.gpu_module("conv.on_gpu") if devices.is_on_gpu(operand) else on_cpu


class _ConvolveRules:
    name = "convolve"

    @staticmethod
    def check(x: Tensor, values: Tensor, bias: Tensor | None, *rest: Any) -> Window:
        _, block_cols, shape, numbers, _, size, backward = rest
        checks.check_operand_types(None, x=x, values=values, bias=bias)
        window = Window.from_numbers(numbers)
        if len(shape) != 2 or len(size) != len(window.kernel):
            raise ValueError(f"a shape of {shape} and a size of {size} do not fit {window}")
        if (
            values.dim() != 3
            or values.shape[0] != block_cols.numel()
            or values.shape[2] % window.taps
        ):
            raise ValueError(
                f"values has shape {tuple(values.shape)}, but needs "
                f"[{block_cols.numel()}, block rows, block columns x {window.taps}]"
            )
        _check_images("x", x, window, shape[not backward])
        check_bias(None if bias is None else bias.shape, shape[::-1] if backward else shape)
        return window

    @staticmethod
    def real(x: Tensor, values: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        window = _ConvolveRules.check(x, values, bias, *rest)
        row_starts, block_cols, shape, _, transposed, size, backward = rest
        block = values.shape[1], values.shape[2] // window.taps
        conv = ConvSpec(layout_of(row_starts, block_cols, shape, block), window, transposed)
        operands = (t if t is None else detach_checked(t) for t in (x, values, bias))
        return _kernels(x).product(*operands, conv, size, backward)  # type: ignore[no-any-return]

    @staticmethod
    def fake(x: Tensor, values: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        _ConvolveRules.check(x, values, bias, *rest)
        return empty_like_images(x, rest[2][rest[6]], rest[5])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, values, _, row_starts, block_cols, *ctx.geometry, _, ctx.is_backward = inputs
        ctx.save_for_backward(x, values, row_starts, block_cols)

    @staticmethod
    def backward(
        ctx: Any, dy: Tensor, product: _Operator = convolve, sampled: _Operator = sampled_convolve
    ) -> tuple[Tensor | None, ...]:
        x, values, *indices = ctx.saved_tensors
        matrix, needs = (*indices, *ctx.geometry), ctx.needs_input_grad
        dx = dvalues = None
        if needs[0]:
            dx = product(dy, values, None, *matrix, x.shape[2:], not ctx.is_backward)
        if needs[1]:
            block = values.shape[1], values.shape[2] // Window.from_numbers(matrix[3]).taps
            dvalues = sampled(*((x, dy) if ctx.is_backward else (dy, x)), *matrix, block)
        dbias = dy.sum((0, *range(2, dy.dim()))) if needs[2] else None
        return dx, dvalues, dbias, *[None] * 7


class _SampledConvolveRules:
    name = "sampled_convolve"

    @staticmethod
    def check(dy: Tensor, x: Tensor, shape: Sequence[int], numbers: Sequence[int]) -> Window:
        checks.check_operand_types(None, dy=dy, x=x)
        window = Window.from_numbers(numbers)
        for name, images, channels in zip(("dy", "x"), (dy, x), shape, strict=True):
            _check_images(name, images, window, channels)
        if dy.shape[0] != x.shape[0]:
            raise ValueError(f"dy has {dy.shape[0]} images, but x has {x.shape[0]}")
        return window

    @staticmethod
    def real(dy: Tensor, x: Tensor, *rest: Any) -> Tensor:
        row_starts, block_cols, shape, numbers, transposed, block = rest
        window = _SampledConvolveRules.check(dy, x, shape, numbers)
        layout = layout_of(row_starts, block_cols, shape, as_block(block))
        conv = ConvSpec(layout, window, transposed)
        return _kernels(x).sampled(detach_checked(dy), detach_checked(x), conv)  # type: ignore[no-any-return]

    @staticmethod
    def fake(dy: Tensor, x: Tensor, *rest: Any) -> Tensor:
        _, block_cols, shape, numbers, _, (rows, cols) = rest
        taps = _SampledConvolveRules.check(dy, x, shape, numbers).taps
        return empty_values(x, block_cols.numel(), rows, cols * taps, dtype=x.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.geometry = inputs[4:7]
        ctx.save_for_backward(*inputs[:4])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dy, x, *indices = ctx.saved_tensors
        matrix, needs = (*indices, *ctx.geometry), ctx.needs_input_grad
        ddy = convolve(x, grad, None, *matrix, dy.shape[2:], False) if needs[0] else None
        dx = convolve(dy, grad, None, *matrix, x.shape[2:], True) if needs[1] else None
        return ddy, dx, *[None] * 6


class _DirectConvolve(torch.autograd.Function):
    """The same rules without the dispatcher. See `ops/eager.py`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        y = _ConvolveRules.real(*inputs)
        _ConvolveRules.setup_context(ctx, inputs, y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if eager.is_plain_gradient(dy):
            return _ConvolveRules.backward(ctx, dy, _ConvolveRules.real, _SampledConvolveRules.real)
        return _ConvolveRules.backward(ctx, dy)


_apply_directly: _Operator = compat.unchecked_apply(_DirectConvolve)


def route_convolve(x: Tensor, values: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    """`convolve`, by a direct call where nothing is watching."""
    is_direct = compat.is_unobserved(x, values, bias, *rest[:2]) and x.is_cpu
    return (_apply_directly if is_direct else convolve)(x, values, bias, *rest)


library.register(_ConvolveRules, batches_first_operand=False, casts=3)
library.register(_SampledConvolveRules, batches_first_operand=False, casts=2)
