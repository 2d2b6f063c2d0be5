"""The dense product on arrays of any library: its checks, and what is copied when."""

import functools
import numbers
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from blockwright.cpu import tuned
from blockwright.cpu.common.backend import ArrayBackend, contiguous_copy
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.common.view import View
from blockwright.cpu.dense.launch import DenseLaunch

Shape = tuple[int, ...]


def check_factors(alpha: object, beta: object, *, has_out: bool) -> None:
    for name, factor in (("alpha", alpha), ("beta", beta)):
        if not isinstance(factor, float | int | numbers.Real):
            raise TypeError(f"{name} must be a real number, got {type(factor).__name__}")
    if beta != 0 and not has_out:
        raise ValueError(f"beta is {beta}, but there is no out for it to scale")


def check_inner_sizes(a: Shape, b: Shape) -> None:
    if not a or not b or a[-1] != b[-2 if len(b) > 1 else -1]:
        raise ValueError(
            f"a has shape {tuple(a)} and b has {tuple(b)}, but need [..., m, k] and [..., k, n]"
        )


def result_shape(a: Shape, b: Shape) -> Shape:
    """As in NumPy: batches broadcast, and a vector's missing dimension is left out."""
    check_inner_sizes(a, b)
    batch = a[:-2]
    if len(b) > 2:
        try:
            batch = np.broadcast_shapes(a[:-2], b[:-2])
        except ValueError:
            raise ValueError(
                f"the batch dimensions of a, {a[:-2]}, and of b, {b[:-2]}, do not broadcast"
            ) from None
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _as_matrices(view: View | None, no_rows: bool, no_cols: bool) -> View | None:
    """`view` with any dimension that a vector lacks put back, if kernels can use it in place."""
    if view is None:
        return None
    dtype, shape, strides = view
    if no_cols:
        shape, strides = (*shape, 1), (*strides, 1)
    if no_rows:
        shape, strides = (*shape[:-1], 1, shape[-1]), (*strides[:-1], 1, strides[-1])
    view = View(dtype, shape, strides)
    return view if view.is_usable else None


def _bytes_of(view: View, address: int) -> range:
    steps = [(size - 1) * stride * view.dtype.size for size, stride in zip(*view[1:], strict=True)]
    low, high = sum(step for step in steps if step < 0), sum(step for step in steps if step > 0)
    return range(address + low, address + high + view.dtype.size)


def _check_distinct_elements(out: View) -> None:
    reach = 0
    for stride, size in sorted(zip(map(abs, out.strides), out.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise ValueError(
                f"out has shape {out.shape} and strides {out.strides}, so its elements may overlap"
            )
        reach += (size - 1) * stride


@functools.lru_cache(maxsize=256)
def _launch(a: View, b: View, c: View, machine: Machine, process: int) -> DenseLaunch:
    # A forked child has other threads, so it may not use its parent's launches.
    return tuned.dense(a, b, c, machine)


def matmul(
    backend: ArrayBackend,
    a: Any,
    b: Any,
    out: Any,
    alpha: float,
    beta: float,
    remember: Callable[[DenseLaunch, Any], None] | None = None,
) -> Any:
    """out = alpha a @ b + beta out. The caller has checked that `out` may be written.

    If nothing had to be copied, `remember` gets the launch and the result.
    """
    originals = a, b
    check_factors(alpha, beta, has_out=out is not None)
    backend.common_type(a=a, b=b, **({} if out is None else {"out": out}))
    shape = result_shape(tuple(a.shape), tuple(b.shape))
    if out is not None and tuple(out.shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the product has shape {shape}")
    result = backend.empty(shape, a) if out is None else out
    if 0 in shape:
        return result

    def place(array: Any, *missing: bool) -> tuple[Any, View, int]:
        view = _as_matrices(backend.view(array), *missing)
        if view is None:
            return place(contiguous_copy(backend, array), *missing)
        return array, view, backend.address(array)

    no_rows, no_cols = a.ndim == 1, b.ndim == 1
    (a, a_view, a_at), (b, b_view, b_at) = place(a, no_rows, False), place(b, False, no_cols)
    if out is not None and (out_view := backend.view(out)) is not None:
        _check_distinct_elements(out_view)
    c, c_view, c_at = place(result, no_rows, no_cols)
    if c is out:
        written = _bytes_of(c_view, c_at)
        for read in (_bytes_of(a_view, a_at), _bytes_of(b_view, b_at)):
            if c is out and read.start < written.stop and written.start < read.stop:
                c, c_view, c_at = place(contiguous_copy(backend, out), no_rows, no_cols)
    launch = _launch(a_view, b_view, c_view, backend.machine(), os.getpid())  # type: ignore[arg-type]
    launch.run(a_at, b_at, c_at, float(alpha), float(beta))
    if c is not result:
        result[...] = c
    elif remember is not None and a is originals[0] and b is originals[1]:
        remember(launch, result)
    return result
