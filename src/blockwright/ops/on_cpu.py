"""The sparse products on real CPU tensors, without gradients.

A small product takes less time than checking it would. So each layout remembers, for the shapes,
strides and dtypes that have passed the checks, what to run; anything else is checked in full.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads

from blockwright.cpu import tuned
from blockwright.cpu.common.checks import check_activation
from blockwright.cpu.common.launch import LARGE_RESULT
from blockwright.cpu.sparse.launch import SparseCall, SparseLaunch
from blockwright.jit.scratch import prefer_huge_pages
from blockwright.layout import Layout
from blockwright.ops import checks, machine

_SIGNATURES_KEPT = 256

Conversion = Callable[[Tensor], Tensor]


class _Prepared(NamedTuple):
    launch: SparseLaunch
    result_shape: tuple[int, ...]
    conversions: tuple[Conversion | None, ...] | None
    """What brings each operand into a form that the kernel reads, if any needs it."""
    reaches: tuple[int, ...]
    """How many elements of its storage each operand spans."""
    is_large: bool


def _signature(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu, tensor.is_neg()


def address(tensor: Tensor, reach: int) -> int:
    start = tensor.data_ptr()
    # A storage can be shrunk or freed under its tensor, as sharded training does.
    needed = (tensor.storage_offset() + reach) * tensor.itemsize
    if (tensor.untyped_storage().nbytes() < needed or not start) and reach:
        raise ValueError(
            f"a tensor of shape {tuple(tensor.shape)} needs {needed} bytes of storage, "
            "but its storage has been shrunk or freed"
        )
    return start


def checked(tensor: Tensor) -> Tensor:
    """Its plain numbers, once its storage is known to hold them."""
    if not tensor.is_meta:
        address(tensor, reach(tensor))
    return tensor.detach().resolve_neg()


def on_huge_pages(result: Tensor) -> Tensor:
    if result.nbytes >= LARGE_RESULT:
        prefer_huge_pages(result.data_ptr(), result.nbytes)
    return result


def _prepared(
    prepare: Callable[..., _Prepared],
    layout: Layout,
    first: Tensor,
    second: Tensor,
    gate: Tensor | None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> _Prepared:
    key = None
    try:
        key = (
            prepare,
            activation,
            get_num_threads(),
            machine.forks,
            _signature(first),
            _signature(second),
            gate is None or _signature(gate),
            bias is None or _signature(bias),
        )
        prepared: _Prepared | None = layout._derived[_Prepared][key]
    except (KeyError, AttributeError, TypeError, RuntimeError):
        prepared = None  # New, or something that the checks will name.
    if prepared is None:
        prepared = prepare(layout, first, second, gate, bias, activation)
        known = layout._derived.setdefault(_Prepared, {})
        if len(known) >= _SIGNATURES_KEPT:
            known.clear()
        known[key] = prepared
    return prepared


def _addresses(
    prepared: _Prepared,
    first: Tensor,
    second: Tensor,
    gate: Tensor | None,
    bias: Tensor | None = None,
) -> tuple[Sequence[int], object]:
    """Where the kernel finds the operands, and any copies that must outlive its run."""
    reaches = prepared.reaches
    addresses = [
        address(first, reaches[0]),
        address(second, reaches[1]),
        0 if gate is None else address(gate, reaches[2]),
        0 if bias is None else address(bias, reaches[3]),
    ]
    if prepared.conversions is None:
        return addresses, None
    copies = []
    for i, operand in enumerate((first, second, gate, bias)):
        convert = prepared.conversions[i]
        if convert is not None and operand is not None:
            copies.append(convert(operand))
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
    prepared = _prepared(prepare_linear, layout, x, values, gate, bias, activation)
    at, _copies = _addresses(prepared, x, values, gate, bias)
    y = x.new_empty(*prepared.result_shape)
    if prepared.is_large:
        prefer_huge_pages(y.data_ptr(), y.nbytes)
    prepared.launch.run(at[0], at[1], y.data_ptr(), at[3], at[2])
    return y


def transposed_linear(dy: Tensor, values: Tensor, layout: Layout, gate: Tensor | None) -> Tensor:
    prepared = _prepared(prepare_transposed, layout, dy, values, gate)
    at, _copies = _addresses(prepared, dy, values, gate)
    dx = dy.new_empty(*prepared.result_shape)
    if prepared.is_large:
        prefer_huge_pages(dx.data_ptr(), dx.nbytes)
    prepared.launch.run(dx.data_ptr(), at[1], at[0], 0, at[2])
    return dx


def sampled_matmul(a: Tensor, b: Tensor, layout: Layout, gate: Tensor | None) -> Tensor:
    prepared = _prepared(prepare_sampled, layout, a, b, gate)
    at, _copies = _addresses(prepared, a, b, gate)
    values = empty_values(a, *prepared.result_shape, dtype=real_type(a.dtype))
    if prepared.is_large:
        prefer_huge_pages(values.data_ptr(), values.nbytes)
    if a.shape[1] == 0:
        values.zero_()
    prepared.launch.run(at[1], values.data_ptr(), at[0], 0, at[2])
    return values if values.dtype is a.dtype else values.to(a.dtype)


def empty_values(like: Tensor, nnz: int, rows: int, cols: int, *, dtype: torch.dtype) -> Tensor:
    return like.new_empty_strided((nnz, rows, cols), input_major(rows, cols), dtype=dtype)


def input_major(rows: int, cols: int) -> tuple[int, int, int]:
    """The strides of values whose blocks are stored column by column."""
    return rows * cols, 1, rows


def plain_launch(
    prepare: Callable[..., _Prepared],
    layout: Layout,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> SparseLaunch | None:
    """The launch for these operands, if all that it needs is their addresses and a result."""
    prepared = _prepared(prepare, layout, first, second, None, bias, activation)
    return None if prepared.conversions or prepared.is_large else prepared.launch


def prepare_linear(
    layout: Layout,
    x: Tensor,
    values: Tensor,
    gate: Tensor | None,
    bias: Tensor | None,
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
    call = SparseCall(layout, dtype, rows, stride, outs, gate is not None, row_major)
    fixes = fix_x, fix_values, _as_vector(gate, real_type(x.dtype)), _as_vector(bias, x.dtype)
    ready = tuned.forward(call, activation, machine.current())
    return _finish(ready, (*x.shape[:-1], outs), fixes, (x, values, gate, bias))


def prepare_transposed(
    layout: Layout, dy: Tensor, values: Tensor, gate: Tensor | None, *_: None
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
    call = SparseCall(layout, dtype, rows, ins, stride, gate is not None, row_major)
    fixes = fix_dy, fix_values, _as_vector(gate, real_type(dy.dtype)), None
    ready = tuned.input_grad(call, machine.current())
    return _finish(ready, (*dy.shape[:-1], ins), fixes, (dy, values, gate))


def prepare_sampled(
    layout: Layout, a: Tensor, b: Tensor, gate: Tensor | None, *_: None
) -> _Prepared:
    dtype = checks.check_sampled(a, b, gate, shape=layout.shape, nnz=layout.nnz)
    (a_turned, a_stride, fix_a), (b_turned, b_stride, fix_b) = _as_factor(a), _as_factor(b)
    call = SparseCall(layout, dtype, a.shape[1], b_stride, a_stride, gate is not None)
    fixes = fix_a, fix_b, _as_vector(gate, real_type(a.dtype)), None
    ready = tuned.sampled(
        call, machine.current(), inputs_transposed=b_turned, outputs_transposed=a_turned
    )
    return _finish(ready, (layout.nnz, *layout.block), fixes, (a, b, gate))


def _finish(
    ready: SparseLaunch,
    shape: tuple[int, ...],
    conversions: tuple[Conversion | None, ...],
    operands: tuple[Any, ...],
) -> _Prepared:
    if not operands[0].is_cpu:
        raise ValueError(f"tensors on {operands[0].device} hold no data to multiply")
    is_large = math.prod(shape) * operands[0].itemsize >= LARGE_RESULT
    reaches = tuple(map(reach, operands))
    return _Prepared(ready, shape, conversions if any(conversions) else None, reaches, is_large)


def reach(tensor: Tensor | None) -> int:
    if tensor is None or tensor.numel() == 0:
        return 0
    elements = 1
    for size, step in zip(tensor.shape, tensor.stride(), strict=False):
        elements += (size - 1) * step
    return elements


def real_type(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


def _plain_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_neg().contiguous()


def _as_rows(tensor: Tensor) -> tuple[int, Conversion | None]:
    """The distance between rows, once all leading dimensions are taken as one."""
    width = tensor.shape[-1]
    leading = [
        pair for pair in zip(tensor.shape[:-1], tensor.stride(), strict=False) if pair[0] != 1
    ]
    evenly_spaced = all(outer == size * inner for (_, outer), (size, inner) in pairwise(leading))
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
