"""The three grouped products, which are one another's gradients.

Group `g` has the rows from `offsets[g]` up to `offsets[g + 1]`. A dense weight is [group, out, in].
A sparse one is the values of a layout in which the groups' matrices are stacked.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blockwright.cpu.common.checks import check_weight
from blockwright.interop.indices import layout_of
from blockwright.layout import Layout
from blockwright.ops import checks, devices, transforms
from blockwright.ops.grouped import on_cpu
from blockwright.ops.on_cpu import detach_checked, empty_values

INDICES = "Tensor? row_starts, Tensor? block_cols, SymInt[] shape"


class GroupedWeight(NamedTuple):
    values: Tensor
    row_starts: Tensor | None
    block_cols: Tensor | None
    shape: Sequence[int]
    """(groups, out, in)"""


def _check_operands(offsets: Tensor, shape: Sequence[int], **rows: tuple[Tensor, int]) -> None:
    """Each of `rows` comes with its width."""
    if len(shape) != 3 or min(shape) < 1:
        raise ValueError(f"shape must be (groups, out, in), got {tuple(shape)}")
    first = next(iter(rows.values()))[0]
    for name, (matrix, width) in rows.items():
        if matrix.dim() != 2 or matrix.shape != (first.shape[0], width):
            raise ValueError(f"{name} has shape {tuple(matrix.shape)}, but needs [rows, {width}]")
    if offsets.dtype != torch.int64 or offsets.shape != (shape[0] + 1,):
        raise ValueError(
            f"offsets must be {shape[0] + 1} int64s, one more than the groups; "
            f"got {offsets.dtype} of shape {tuple(offsets.shape)}"
        )
    if offsets.device != first.device:
        raise ValueError(f"offsets is on {offsets.device}, but the rows are on {first.device}")


def _read_layout(
    row_starts: Any, block_cols: Any, shape: Sequence[int], block: Any
) -> Layout | None:
    if row_starts is None or block_cols is None:
        return None
    groups, outs, ins = shape
    layout = layout_of(row_starts, block_cols, (groups * outs, ins), block)
    if outs % layout.block[0]:
        raise ValueError(
            f"a group's {outs} outputs are no whole number of blocks of {layout.block}"
        )
    return layout


def _with_contiguous_rows(matrix: Tensor) -> Tensor:
    matrix = detach_checked(matrix)
    return matrix if matrix.stride(1) == 1 else matrix.clone(memory_format=torch.contiguous_format)


def _kernels(x: Tensor) -> Any:
    return devices.gpu_module("grouped.on_gpu") if devices.is_on_gpu(x) else on_cpu


class _GroupedLinearRules:
    name = "grouped_linear"
    signature = f"(Tensor x, Tensor values, Tensor offsets, {INDICES}, bool transposed) -> Tensor"

    @staticmethod
    def check(x: Tensor, values: Tensor, offsets: Tensor, *rest: Any) -> int:
        """It gives the result's width."""
        row_starts, block_cols, shape, transposed = rest
        checks.check_operand_types(None, x=x, values=values)
        _check_operands(offsets, shape, x=(x, shape[1 if transposed else -1]))
        if row_starts is not None and block_cols is not None and values.dim() == 3:
            check_weight(block_cols.numel(), values.shape[1:], values.shape, None)
        elif tuple(values.shape) != tuple(shape):
            raise ValueError(f"the weight has shape {tuple(values.shape)}, and not {tuple(shape)}")
        return shape[2 if transposed else 1]  # type: ignore[no-any-return]

    @staticmethod
    def real(x: Tensor, values: Tensor, offsets: Tensor, *rest: Any) -> Any:
        outs, (*matrix, transposed) = _GroupedLinearRules.check(x, values, offsets, *rest), rest
        layout = _read_layout(*matrix, values.shape[1:])  # type: ignore[call-arg]
        operands = (
            _with_contiguous_rows(x),
            detach_checked(values),
            detach_checked(offsets).contiguous(),
        )
        return _kernels(x).multiply(*operands, layout, outs, transposed)

    @staticmethod
    def fake(x: Tensor, *rest: Any) -> Tensor:
        return x.new_empty(x.shape[0], _GroupedLinearRules.check(x, *rest))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *tensors, ctx.shape, ctx.transposed = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, values, *indices = ctx.saved_tensors
        dx = dvalues = None
        if ctx.needs_input_grad[0]:
            dx = _multiply(grad, values, *indices, ctx.shape, not ctx.transposed)
        if ctx.needs_input_grad[1]:
            sides = (x, grad) if ctx.transposed else (grad, x)
            dvalues = _sample(*sides, *indices, ctx.shape, values.shape[1:])
        return dx, dvalues, *[None] * 5


class _GroupedSampledRules:
    name = "grouped_sampled"
    signature = f"(Tensor dy, Tensor x, Tensor offsets, {INDICES}, SymInt[] block) -> Tensor"

    @staticmethod
    def check(dy: Tensor, x: Tensor, offsets: Tensor, shape: Sequence[int]) -> None:
        checks.check_operand_types(None, dy=dy, x=x)
        _check_operands(offsets, shape, dy=(dy, shape[-2]), x=(x, shape[-1]))

    @staticmethod
    def real(dy: Tensor, x: Tensor, offsets: Tensor, *rest: Any) -> Any:
        _GroupedSampledRules.check(dy, x, offsets, rest[2])
        operands = *map(_with_contiguous_rows, (dy, x)), detach_checked(offsets).contiguous()
        return _kernels(x).sample(*operands, _read_layout(*rest))

    @staticmethod
    def fake(dy: Tensor, x: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
        row_starts, block_cols, shape, block = rest
        _GroupedSampledRules.check(dy, x, offsets, shape)
        if row_starts is None or block_cols is None:
            return x.new_empty(shape)
        return empty_values(x, block_cols.numel(), *block, dtype=x.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *tensors, ctx.shape, _ = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (dy, x, *indices), needs = ctx.saved_tensors, ctx.needs_input_grad
        ddy = _multiply(x, grad, *indices, ctx.shape, False) if needs[0] else None
        dx = _multiply(dy, grad, *indices, ctx.shape, True) if needs[1] else None
        return ddy, dx, *[None] * 5


_multiply = transforms.define_operator(_GroupedLinearRules, casts=2)
_sample = transforms.define_operator(_GroupedSampledRules, casts=2)


def grouped_linear(x: Tensor, weight: GroupedWeight, offsets: Tensor) -> Tensor:
    """Each group's rows times the transpose of its weight."""
    values, *matrix = weight
    return _multiply(x, values, offsets, *matrix, False)  # type: ignore[no-any-return]
