"""The sparse products on real CPU tensors, without gradients.

A small product takes less time than checking it would. So each layout remembers, for the shapes,
strides and dtypes that have passed the checks, what to run; anything else is checked in full.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blockwright.cpu import launch
from blockwright.cpu.checks import check_activation
from blockwright.cpu.launch import Call, Launch
from blockwright.jit.scratch import prefer_huge_pages
from blockwright.layout import Layout
from blockwright.ops import checks, machine

_SIGNATURES_KEPT = 256

Conversion = Callable[[Tensor], Tensor]


class _Prepared(NamedTuple):
    launch: Launch
    result_shape: tuple[int, ...]
    conversions: tuple[Conversion | None, ...] | None
    """What brings each operand into a form that the kernel reads, if any needs it."""
    reaches: tuple[int, ...]
    """How many elements of its storage each operand spans."""
    is_large: bool


def _signature(tensor: Tensor | None) -> Hashable:
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu, tensor.is_neg()


def _prepared(
    prepare: Callable[..., _Prepared], layout: Layout, operands: tuple[Any, ...], option: Hashable
) -> _Prepared:
    key = None
    try:
        key = prepare, option, torch.get_num_threads(), machine.forks, *map(_signature, operands)
        return layout._derived[_Prepared][key]  # type: ignore[no-any-return]
    except (KeyError, AttributeError, TypeError, RuntimeError):
        pass  # New, or something that the checks will name.
    prepared = prepare(layout, *operands, option)
    known = layout._derived.setdefault(_Prepared, {})
    if len(known) >= _SIGNATURES_KEPT:
        known.clear()
    known[key] = prepared
    return prepared


def _addresses(prepared: _Prepared, operands: tuple[Any, ...]) -> tuple[list[int], Any]:
    """Where the kernel finds each operand, and the copies that must outlive its run."""
    addresses = []
    for tensor, reach in zip(operands, prepared.reaches, strict=True):
        if not reach:
            addresses.append(0)
            continue
        # A storage can be shrunk or freed under its tensor, as sharded training does.
        needed = (tensor.storage_offset() + reach) * tensor.itemsize
        address = tensor.data_ptr()
        if not address or tensor.untyped_storage().nbytes() < needed:
            raise ValueError(
                f"a tensor of shape {tuple(tensor.shape)} needs {needed} bytes of storage, "
                "but its storage has been shrunk or freed"
            )
        addresses.append(address)
    if prepared.conversions is None:
        return addresses, None
    copies = []
    for i, convert in enumerate(prepared.conversions):
        if convert is not None:
            copies.append(convert(operands[i]))
            addresses[i] = copies[-1].data_ptr()
    return addresses, copies


def linear(
    x: Tensor,
    values: Tensor,
    layout: Layout,
    bias: Tensor | None,
    activation: str | None,
    gate: Tensor | None,
) -> Tensor:
    operands = x, values, bias, gate
    prepared = _prepared(_prepare_linear, layout, operands, activation)
    (x_at, values_at, bias_at, gate_at), _copies = _addresses(prepared, operands)
    y = x.new_empty(prepared.result_shape)
    prepared.launch.run(x_at, values_at, _result_address(y, prepared), bias_at, gate_at)
    return y


def transposed_linear(dy: Tensor, values: Tensor, layout: Layout, gate: Tensor | None) -> Tensor:
    operands = dy, values, gate
    prepared = _prepared(_prepare_transposed, layout, operands, None)
    (dy_at, values_at, gate_at), _copies = _addresses(prepared, operands)
    dx = dy.new_empty(prepared.result_shape)
    prepared.launch.run(_result_address(dx, prepared), values_at, dy_at, 0, gate_at)
    return dx


def sampled_matmul(a: Tensor, b: Tensor, layout: Layout, gate: Tensor | None) -> Tensor:
    operands = a, b, gate
    prepared = _prepared(_prepare_sampled, layout, operands, None)
    (a_at, b_at, gate_at), _copies = _addresses(prepared, operands)
    values = empty_values(a, *prepared.result_shape, dtype=_real(a.dtype))
    if a.shape[1] == 0:
        values.zero_()
    prepared.launch.run(b_at, _result_address(values, prepared), a_at, 0, gate_at)
    return values if values.dtype is a.dtype else values.to(a.dtype)


def empty_values(like: Tensor, nnz: int, rows: int, cols: int, *, dtype: torch.dtype) -> Tensor:
    return like.new_empty_strided((nnz, rows, cols), (rows * cols, 1, rows), dtype=dtype)


def _result_address(result: Tensor, prepared: _Prepared) -> int:
    address = result.data_ptr()
    if prepared.is_large:
        prefer_huge_pages(address, result.nbytes)
    return address


def _prepare_linear(
    layout: Layout,
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    activation: str | None,
) -> _Prepared:
    dtype = checks.check_product(
        x,
        values,
        bias,
        gate,
        shape=layout.shape,
        block=layout.block,
        nnz=layout.nnz,
        transposed=False,
    )
    check_activation(activation)
    (stride, fix_x), (row_major, fix_values) = _as_rows(x), _as_blocks(values)
    rows, outs = math.prod(x.shape[:-1]), layout.shape[0]
    call = Call(layout, dtype, rows, stride, outs, gate is not None, row_major)
    fixes = fix_x, fix_values, _as_vector(bias, x.dtype), _as_vector(gate, _real(x.dtype))
    ready = launch.forward(call, activation, machine.current())
    return _finish(ready, (*x.shape[:-1], outs), fixes, (x, values, bias, gate))


def _prepare_transposed(
    layout: Layout, dy: Tensor, values: Tensor, gate: Tensor | None, _: None
) -> _Prepared:
    dtype = checks.check_product(
        dy,
        values,
        None,
        gate,
        shape=layout.shape,
        block=layout.block,
        nnz=layout.nnz,
        transposed=True,
    )
    (stride, fix_dy), (row_major, fix_values) = _as_rows(dy), _as_blocks(values)
    rows, ins = math.prod(dy.shape[:-1]), layout.shape[1]
    call = Call(layout, dtype, rows, ins, stride, gate is not None, row_major)
    fixes = fix_dy, fix_values, _as_vector(gate, _real(dy.dtype))
    ready = launch.input_grad(call, machine.current())
    return _finish(ready, (*dy.shape[:-1], ins), fixes, (dy, values, gate))


def _prepare_sampled(
    layout: Layout, a: Tensor, b: Tensor, gate: Tensor | None, _: None
) -> _Prepared:
    dtype = checks.check_sampled(a, b, gate, shape=layout.shape, nnz=layout.nnz)
    (a_turned, a_stride, fix_a), (b_turned, b_stride, fix_b) = _as_factor(a), _as_factor(b)
    call = Call(layout, dtype, a.shape[1], b_stride, a_stride, gate is not None)
    fixes = fix_a, fix_b, _as_vector(gate, _real(a.dtype))
    ready = launch.sampled(
        call, machine.current(), inputs_transposed=b_turned, outputs_transposed=a_turned
    )
    return _finish(ready, (layout.nnz, *layout.block), fixes, (a, b, gate))


def _finish(
    ready: Launch,
    shape: tuple[int, ...],
    conversions: tuple[Conversion | None, ...],
    operands: tuple[Any, ...],
) -> _Prepared:
    if not operands[0].is_cpu:
        raise ValueError(f"tensors on {operands[0].device} hold no data to multiply")
    is_large = math.prod(shape) * operands[0].itemsize >= launch.LARGE_RESULT
    reaches = tuple(map(_reach, operands))
    return _Prepared(ready, shape, conversions if any(conversions) else None, reaches, is_large)


def _reach(tensor: Tensor | None) -> int:
    if tensor is None or tensor.numel() == 0:
        return 0
    return 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _real(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


def _plain_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_neg().contiguous()


def _as_rows(tensor: Tensor) -> tuple[int, Conversion | None]:
    """The distance between rows, once all leading dimensions are taken as one."""
    width = tensor.shape[-1]
    leading = [
        pair for pair in zip(tensor.shape[:-1], tensor.stride(), strict=False) if pair[0] != 1
    ]
    evenly_spaced = all(
        outer == size * inner
        for (_, outer), (size, inner) in zip(leading, leading[1:], strict=False)
    )
    if tensor.is_neg() or not evenly_spaced or (width > 1 and tensor.stride(-1) != 1):
        return width, _plain_copy
    return leading[-1][1] if leading else width, None


def _as_factor(matrix: Tensor) -> tuple[bool, int, Conversion | None]:
    """For a [features, rows] matrix: whether it is read in that order, and its stride."""
    if not matrix.is_neg():
        if matrix.stride(0) == 1 or matrix.shape[0] == 1:
            return False, matrix.stride(1), None
        if matrix.stride(1) == 1:
            return True, matrix.stride(0), None
    return False, matrix.shape[0], lambda tensor: _plain_copy(tensor.T)


def _as_blocks(values: Tensor) -> tuple[bool, Conversion | None]:
    """Whether each block is stored row by row."""
    if not values.is_neg():
        if values.mT.is_contiguous():
            return False, None
        if values.is_contiguous():
            return True, None
    return False, lambda tensor: _plain_copy(tensor.mT)


def _as_vector(vector: Tensor | None, dtype: torch.dtype) -> Conversion | None:
    if vector is None or (vector.dtype is dtype and vector.is_contiguous() and not vector.is_neg()):
        return None
    return lambda tensor: _plain_copy(tensor.to(dtype))
