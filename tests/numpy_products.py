"""The sparse launchers on NumPy arrays, so that kernels can be tested without PyTorch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockwright.cpu import tuned
from blockwright.cpu.common import checks
from blockwright.cpu.common.backend import NUMPY, this_machine
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.sparse.launch import SparseCall
from blockwright.jit.scalars import Scalar
from blockwright.layout import Layout

Array = NDArray[Any]


def linear(
    x: Array,
    values: Array,
    layout: Layout,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    gate: Array | None = None,
    machine: Machine | None = None,
) -> Array:
    """activation(x @ W.T + bias), for x of [..., in]."""
    dtype = _common_type(x=x, values=values, bias=bias)
    checks.check_activation(activation)
    checks.check_weight(layout.nnz, layout.block, values.shape, _shape_of(gate))
    checks.check_features("x", x.shape, layout.shape, 1)
    checks.check_bias(_shape_of(bias), layout.shape)
    inputs, (blocks, row_major) = _as_rows(x), _as_blocks(values)
    y = _empty((*x.shape[:-1], layout.shape[0]), x.dtype)
    bias, gate = None if bias is None else np.ascontiguousarray(bias), _as_gate(gate, x.dtype)
    call = SparseCall(
        layout, dtype, len(inputs), _stride(inputs), layout.shape[0], gate is not None, row_major
    )
    tuned.forward(call, activation, machine or this_machine()).run(
        *map(_address, (inputs, blocks, y, bias, gate))
    )
    return y


def transposed_linear(
    dy: Array,
    values: Array,
    layout: Layout,
    *,
    gate: Array | None = None,
    machine: Machine | None = None,
) -> Array:
    """dy @ W, for dy of [..., out]."""
    dtype = _common_type(dy=dy, values=values)
    checks.check_weight(layout.nnz, layout.block, values.shape, _shape_of(gate))
    checks.check_features("dy", dy.shape, layout.shape, 0)
    outputs, (blocks, row_major), gate = _as_rows(dy), _as_blocks(values), _as_gate(gate, dy.dtype)
    dx = _empty((*dy.shape[:-1], layout.shape[1]), dy.dtype)
    call = SparseCall(
        layout, dtype, len(outputs), layout.shape[1], _stride(outputs), gate is not None, row_major
    )
    tuned.input_grad(call, machine or this_machine()).run(
        *map(_address, (dx, blocks, outputs, None, gate))
    )
    return dx


def sampled_matmul(
    a: Array, b: Array, layout: Layout, *, gate: Array | None = None, machine: Machine | None = None
) -> Array:
    """The present blocks of a @ b.T, each times its gate, in fp32 or wider."""
    dtype = _common_type(a=a, b=b)
    checks.check_factors(a.shape, b.shape, layout.shape)
    checks.check_gate(_shape_of(gate), layout.nnz)
    gate = _as_gate(gate, a.dtype)
    values = _empty((layout.nnz, *layout.block[::-1]), _real(a.dtype))
    if a.shape[1] == 0:
        values.fill(0)
        return values.transpose(0, 2, 1)
    a_transposed, b_transposed = (factor.strides[0] != factor.itemsize for factor in (a, b))
    outputs, inputs = _as_rows(a if a_transposed else a.T), _as_rows(b if b_transposed else b.T)
    call = SparseCall(
        layout, dtype, a.shape[1], _stride(inputs), _stride(outputs), gate is not None
    )
    tuned.sampled(
        call,
        machine or this_machine(),
        inputs_transposed=b_transposed,
        outputs_transposed=a_transposed,
    ).run(*map(_address, (inputs, values, outputs, None, gate)))
    return values.transpose(0, 2, 1)


def _empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return np.empty(shape, dtype)


def _common_type(bias: Array | None = None, **arrays: Array) -> Scalar:
    return NUMPY.common_type(**arrays, **({} if bias is None else {"bias": bias}))


def _real(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype == np.float64 else np.dtype(np.float32)


def _shape_of(array: Array | None) -> tuple[int, ...] | None:
    return None if array is None else np.shape(array)


def _address(array: Array | None) -> int:
    return 0 if array is None else array.ctypes.data


def _stride(matrix: Array) -> int:
    return matrix.strides[0] // matrix.itemsize


def _as_rows(array: Array) -> Array:
    matrix = np.asarray(array).reshape(int(np.prod(array.shape[:-1])), array.shape[-1])
    plain = matrix.strides[1] == matrix.itemsize and matrix.strides[0] % matrix.itemsize == 0
    return matrix if plain else np.array(matrix, order="C")


def _as_blocks(values: Array) -> tuple[Array, bool]:
    """Contiguous values, and whether each block is stored row by row."""
    if values.flags.c_contiguous:
        return values, True
    return np.ascontiguousarray(values.transpose(0, 2, 1)), False


def _as_gate(gate: Array | None, dtype: np.dtype[Any]) -> Array | None:
    return None if gate is None else np.ascontiguousarray(gate, _real(dtype))
