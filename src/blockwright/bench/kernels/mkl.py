"""oneMKL's inspector-executor sparse products, called directly so that no wrapper slows them."""

import ctypes
import functools
import os
import weakref
from collections.abc import Callable
from ctypes import POINTER, byref, c_float, c_int, c_void_p
from importlib import metadata
from typing import Any

import numpy as np
from numpy.typing import NDArray

# From mkl_spblas.h.
_ZERO_BASED, _NON_TRANSPOSE, _GENERAL, _ROW_MAJOR, _COLUMN_MAJOR = 0, 10, 20, 101, 102
_EXPECTED_CALLS = 100_000


class _MklMatrixDescription(ctypes.Structure):
    _fields_ = (("type", c_int), ("mode", c_int), ("diag", c_int))


@functools.cache
def library() -> ctypes.CDLL | None:
    try:
        files = metadata.files("mkl") or []
        path = next(file.locate() for file in files if file.name.startswith("libmkl_rt.so"))
        # The same OpenMP threads as PyTorch's, so that no second pool competes with them.
        os.environ.setdefault("MKL_THREADING_LAYER", "GNU")
        return ctypes.CDLL(str(path))
    except (metadata.PackageNotFoundError, StopIteration, OSError):
        return None


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"oneMKL returned status {status}")


def _pointer(array: NDArray[Any]) -> Any:
    return array.ctypes.data_as(POINTER(c_float))  # keeps the array alive


def prepare_product(
    mkl: ctypes.CDLL, matrix: Any, x: NDArray[Any], threads: int, transposed: bool
) -> Callable[[], NDArray[Any]]:
    """A call that gives x @ matrix.T, for a SciPy CSR or square-block BSR matrix.

    The handle is optimised and the output allocated beforehand. With `transposed`, the
    activations are kept as [features, rows].
    """
    mkl.MKL_Set_Num_Threads(threads)
    (outs, ins), rows = matrix.shape, len(x)
    handle, general = c_void_p(), _MklMatrixDescription(_GENERAL, 0, 0)
    starts, cols = matrix.indptr.astype(np.int32), matrix.indices.astype(np.int32)
    # One-based BSR is the only form that takes column-major activations, with blocks to match.
    one_based = matrix.format == "bsr" and rows > 1 and not transposed
    data = np.ascontiguousarray(matrix.data.transpose(0, 2, 1) if one_based else matrix.data)
    arrays = [
        _pointer(a)
        for a in ((starts + one_based)[:-1], (starts + one_based)[1:], cols + one_based, data)
    ]
    if matrix.format == "bsr":
        side, order = matrix.blocksize[0], _COLUMN_MAJOR if one_based else _ROW_MAJOR
        sizes = outs // side, ins // side, side
        _check(mkl.mkl_sparse_s_create_bsr(byref(handle), int(one_based), order, *sizes, *arrays))
    else:
        _check(mkl.mkl_sparse_s_create_csr(byref(handle), _ZERO_BASED, outs, ins, *arrays))

    source = np.ascontiguousarray(x.T) if transposed else x
    result = (
        np.zeros((outs, rows), np.float32).T if transposed else np.zeros((rows, outs), np.float32)
    )
    head = _NON_TRANSPOSE, c_float(1), handle, general
    arguments: tuple[Any, ...]
    if rows == 1:
        mkl.mkl_sparse_set_mv_hint(handle, _NON_TRANSPOSE, general, _EXPECTED_CALLS)
        function = mkl.mkl_sparse_s_mv
        arguments = *head, _pointer(source), c_float(0), _pointer(result)
    else:
        order, steps = (_ROW_MAJOR, (rows, rows)) if transposed else (_COLUMN_MAJOR, (ins, outs))
        mkl.mkl_sparse_set_mm_hint(handle, _NON_TRANSPOSE, general, order, rows, _EXPECTED_CALLS)
        function = mkl.mkl_sparse_s_mm
        source_arguments = order, _pointer(source), rows, steps[0]
        arguments = *head, *source_arguments, c_float(0), _pointer(result), steps[1]
    mkl.mkl_sparse_optimize(handle)

    def run() -> NDArray[Any]:
        _check(function(*arguments))
        return result

    # The handle points into `arrays`, so they go only when it does.
    weakref.finalize(run, lambda _: mkl.mkl_sparse_destroy(handle), arrays)
    return run
