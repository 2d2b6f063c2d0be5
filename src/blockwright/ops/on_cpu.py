"""The sparse products on real CPU tensors, without gradients."""

import math
from collections.abc import Callable, Sequence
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
from blockwright.ops.signatures import find_or_prepare

Conversion = Callable[[Tensor], Tensor]


class _PreparedProduct(NamedTuple):
    launch: SparseLaunch
    result_shape: tuple[int, ...]
    conversions: tuple[Conversion | None, ...] | None
    """What brings each operand into a form that the kernel reads, if any needs it."""
    spans: tuple[int, ...]
    """How many elements of its storage each operand spans."""
    is_large: bool


def address(tensor: Tensor, span: int) -> int:
    """Where it starts, once its storage is known to hold `span` elements from there."""
    start = tensor.data_ptr()
    # A storage can be shrunk or freed under its tensor, as sharded training does.
    needed = (tensor.storage_offset() + span) * tensor.itemsize
    if (tensor.untyped_storage().nbytes() < needed or not start) and span:
        raise ValueError(
            f"a tensor of shape {tuple(tensor.shape)} needs {needed} bytes of storage, "
            "but its storage has been shrunk or freed"
        )
    return start


def detach_checked(tensor: Tensor) -> Tensor:
    """Check that its storage holds it, and return it without gradient or pending negation."""
    if not tensor.is_meta:
        address(tensor, storage_span(tensor))
    return tensor.detach().resolve_neg()


def advise_huge_pages(result: Tensor) -> Tensor:
    if result.nbytes >= LARGE_RESULT:
        prefer_huge_pages(result.data_ptr(), result.nbytes)
    return result


def _find_or_prepare(prepare: Callable[..., _PreparedProduct], *call: Any) -> _PreparedProduct:
    return find_or_prepare(prepare, (get_num_threads(), machine.forks), *call)


def _locate_operands(
    prepared: _PreparedProduct,
    first: Tensor,
    second: Tensor,
    gate: Tensor | None,
    bias: Tensor | None = None,
) -> tuple[Sequence[int], object]:
    """Where the kernel finds the operands, and any copies that must outlive its run."""
    spans = prepared.spans
    addresses = [
        address(first, spans[0]),
        address(second, spans[1]),
        0 if gate is None else address(gate, spans[2]),
        0 if bias is None else address(bias, spans[3]),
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
    prepared = _find_or_prepare(prepare_linear, layout, x, values, gate, bias, activation)
    addresses, _copies = _locate_operands(prepared, x, values, gate, bias)
    y = x.new_empty(*prepared.result_shape)
    if prepared.is_large:
        prefer_huge_pages(y.data_ptr(), y.nbytes)
    prepared.launch.run(addresses[0], addresses[1], y.data_ptr(), addresses[3], addresses[2])
    return y


def transposed_linear(dy: Tensor, values: Tensor, layout: Layout, gate: Tensor | None) -> Tensor:
    prepared = _find_or_prepare(prepare_transposed, layout, dy, values, gate)
    addresses, _copies = _locate_operands(prepared, dy, values, gate)
    dx = dy.new_empty(*prepared.result_shape)
    if prepared.is_large:
        prefer_huge_pages(dx.data_ptr(), dx.nbytes)
    prepared.launch.run(dx.data_ptr(), addresses[1], addresses[0], 0, addresses[2])
    return dx


def sampled_matmul(a: Tensor, b: Tensor, layout: Layout, gate: Tensor | None) -> Tensor:
    prepared = _find_or_prepare(prepare_sampled, layout, a, b, gate)
    addresses, _copies = _locate_operands(prepared, a, b, gate)
    values = empty_values(a, *prepared.result_shape, dtype=accumulator_dtype(a.dtype))
    if prepared.is_large:
        prefer_huge_pages(values.data_ptr(), values.nbytes)
    if a.shape[1] == 0:
        values.zero_()
    prepared.launch.run(addresses[1], values.data_ptr(), addresses[0], 0, addresses[2])
    return values if values.dtype is a.dtype else values.to(a.dtype)


def empty_in_order(like: Tensor, shape: Sequence[int], order: tuple[int, ...]) -> Tensor:
    """`order` has the axes from the outermost. It is no view, so autograd lets it be edited."""
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def empty_values(like: Tensor, nnz: int, rows: int, cols: int, *, dtype: torch.dtype) -> Tensor:
    return like.new_empty_strided((nnz, rows, cols), input_major_strides(rows, cols), dtype=dtype)


def input_major_strides(rows: int, cols: int) -> tuple[int, int, int]:
    """The strides of values whose blocks are stored column by column."""
    return rows * cols, 1, rows


def plain_launch(
    prepare: Callable[..., _PreparedProduct],
    layout: Layout,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> SparseLaunch | None:
    """The launch for these operands, if all that it needs is their addresses and a result."""
    prepared = _find_or_prepare(prepare, layout, first, second, None, bias, activation)
    return None if prepared.conversions or prepared.is_large else prepared.launch


def prepare_linear(
    layout: Layout,
    x: Tensor,
    values: Tensor,
    gate: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
) -> _PreparedProduct:
    dtype = checks.check_product(x, values, bias, gate, layout.shape, layout.block, layout.nnz)
    check_activation(activation)
    (stride, convert_x), (row_major, convert_values) = _as_rows(x), _as_blocks(values)
    rows, outs = math.prod(x.shape[:-1]), layout.shape[0]
    call = SparseCall(layout, dtype, rows, stride, outs, gate is not None, row_major)
    conversions = (
        convert_x,
        convert_values,
        _as_vector(gate, accumulator_dtype(x.dtype)),
        _as_vector(bias, x.dtype),
    )
    launch = tuned.forward(call, activation, machine.current())
    return _describe_product(launch, (*x.shape[:-1], outs), conversions, (x, values, gate, bias))


def prepare_transposed(
    layout: Layout, dy: Tensor, values: Tensor, gate: Tensor | None, *_: None
) -> _PreparedProduct:
    dtype = checks.check_product(
        dy, values, None, gate, layout.shape, layout.block, layout.nnz, transposed=True
    )
    (stride, convert_dy), (row_major, convert_values) = _as_rows(dy), _as_blocks(values)
    rows, ins = math.prod(dy.shape[:-1]), layout.shape[1]
    call = SparseCall(layout, dtype, rows, ins, stride, gate is not None, row_major)
    conversions = convert_dy, convert_values, _as_vector(gate, accumulator_dtype(dy.dtype)), None
    launch = tuned.input_grad(call, machine.current())
    return _describe_product(launch, (*dy.shape[:-1], ins), conversions, (dy, values, gate))


def prepare_sampled(
    layout: Layout, a: Tensor, b: Tensor, gate: Tensor | None, *_: None
) -> _PreparedProduct:
    dtype = checks.check_sampled(a, b, gate, shape=layout.shape, nnz=layout.nnz)
    (a_transposed, a_stride, convert_a), (b_transposed, b_stride, convert_b) = (
        _as_factor(a),
        _as_factor(b),
    )
    call = SparseCall(layout, dtype, a.shape[1], b_stride, a_stride, gate is not None)
    conversions = convert_a, convert_b, _as_vector(gate, accumulator_dtype(a.dtype)), None
    launch = tuned.sampled(
        call, machine.current(), inputs_transposed=b_transposed, outputs_transposed=a_transposed
    )
    return _describe_product(launch, (layout.nnz, *layout.block), conversions, (a, b, gate))


def _describe_product(
    launch: SparseLaunch,
    shape: tuple[int, ...],
    conversions: tuple[Conversion | None, ...],
    operands: tuple[Any, ...],
) -> _PreparedProduct:
    if not operands[0].is_cpu:
        raise ValueError(f"tensors on {operands[0].device} hold no data to multiply")
    is_large = math.prod(shape) * operands[0].itemsize >= LARGE_RESULT
    spans = tuple(map(storage_span, operands))
    return _PreparedProduct(
        launch, shape, conversions if any(conversions) else None, spans, is_large
    )


def storage_span(tensor: Tensor | None) -> int:
    """How many elements of its storage it spans."""
    if tensor is None or tensor.numel() == 0:
        return 0
    elements = 1
    for size, step in zip(tensor.shape, tensor.stride(), strict=False):
        elements += (size - 1) * step
    return elements


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums of `dtype` are accumulated."""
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
