"""Repeating an earlier direct call, with almost no Python.

A small product takes 10 us and flushes the interpreter from the cache, after which even the
remembered checks of `on_cpu` take longer than it did. The guards that `torch.compile` uses compare
types, shapes, strides, dtypes and the whole dispatch state (modes, transforms, autocast, tracing)
in one native call. Each class here has `remember`, to call after a direct call, and `matches`.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.backends.cuda import matmul as matmul_settings

from blockwright.cpu.common.launch import LARGE_RESULT
from blockwright.cpu.dense.launch import DenseLaunch
from blockwright.cpu.sparse.launch import SparseLaunch
from blockwright.interop import compat
from blockwright.interop.compat import PLAIN_TYPES, empty_strided_cpu, unguarded_state
from blockwright.layout import Layout
from blockwright.ops import devices, machine, on_cpu

_MATMULS_KEPT = 256

_TensorSpec = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
"""A tensor's shape, strides and dtype."""


def _spec_of(tensor: Tensor) -> _TensorSpec:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


class _RepeatedCall:
    """Recognises a call like an earlier one that passed every check."""

    def __init__(self, tensors: Sequence[Tensor], options: object) -> None:
        self._check = compat.guard_tensors(*tensors)
        self._state = unguarded_state(options, machine.forks)
        self._count, self._itemsize = len(tensors), tensors[0].itemsize
        self._spans = tuple(map(on_cpu.storage_span, tensors))

    def matches(self, options: object, a: Tensor, b: Tensor, c: Tensor | None) -> bool:
        count = 2 if c is None else 3
        if self._state != unguarded_state(options, machine.forks) or self._count != count:
            return False
        try:
            # The guards abort the process on a nested tensor.
            if a.is_nested or b.is_nested or (c is not None and c.is_nested):
                return False
        except AttributeError:
            return False
        spans, size = self._spans, self._itemsize
        return (
            (self._check(a, b) if c is None else self._check(a, b, c))
            and a.untyped_storage().nbytes() >= (a.storage_offset() + spans[0]) * size
            and b.untyped_storage().nbytes() >= (b.storage_offset() + spans[1]) * size
            and (
                c is None or c.untyped_storage().nbytes() >= (c.storage_offset() + spans[2]) * size
            )
        )


class RepeatedLinear(_RepeatedCall):
    """Matches `(activation, x, values, bias)`."""

    records_gradients: bool
    _run: Callable[[int, int, int, int], None]
    _y: _TensorSpec

    @classmethod
    def remember(
        cls,
        layout: Layout,
        x: Tensor,
        values: Tensor,
        bias: Tensor | None,
        activation: str | None,
        y: Tensor,
    ) -> None:
        if not compat.HAS_GUARDS:
            return
        launch = on_cpu.plain_launch(on_cpu.prepare_linear, layout, x, values, bias, activation)
        if launch is not None:
            call = cls((x, values) if bias is None else (x, values, bias), activation)
            call._run, call._y = launch.run, _spec_of(y)
            call.records_gradients = y.requires_grad
            layout._derived[cls] = call

    def __call__(self, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        y: Tensor = empty_strided_cpu(*self._y)
        self._run(
            x.data_ptr(), values.data_ptr(), y.data_ptr(), 0 if bias is None else bias.data_ptr()
        )
        return y


class RepeatedGpuLinear(_RepeatedCall):
    """Takes the place of a layout's `RepeatedLinear`."""

    records_gradients: bool
    _product: Callable[..., Tensor]
    _precision: str | None
    _is_deterministic: bool

    @classmethod
    def remember(
        cls,
        layout: Layout,
        x: Tensor,
        values: Tensor,
        bias: Tensor | None,
        activation: str | None,
        y: Tensor,
    ) -> None:
        if not compat.HAS_GUARDS:
            return
        product = devices.gpu_module("on_gpu").plain_linear(x, values, layout, bias, activation)
        if product is not None:
            call = cls((x, values) if bias is None else (x, values, bias), activation)
            call._product, call.records_gradients = product, y.requires_grad
            call._precision = matmul_settings.fp32_precision if x.itemsize == 4 else None
            call._is_deterministic = torch.are_deterministic_algorithms_enabled()
            layout._derived[RepeatedLinear] = call

    def matches(self, options: object, a: Tensor, b: Tensor, c: Tensor | None) -> bool:
        if self._is_deterministic is not torch.are_deterministic_algorithms_enabled():
            return False
        is_as_precise = self._precision is None or self._precision == matmul_settings.fp32_precision
        return is_as_precise and _RepeatedCall.matches(self, options, a, b, c)

    def __call__(self, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        return self._product(x, values, None, bias)


class RepeatedBackward(_RepeatedCall):
    """Matches `(needs, dy, x, values)`, where `needs` says which gradients are wanted."""

    _input_grad: SparseLaunch | Literal[False]
    _weight_grad: SparseLaunch | Literal[False]
    _dx: _TensorSpec
    _dvalues: _TensorSpec

    @classmethod
    def remember(
        cls, layout: Layout, needs: Sequence[bool], dy: Tensor, x: Tensor, values: Tensor
    ) -> None:
        # 16-bit weight gradients are summed elsewhere and then rounded.
        if not compat.HAS_GUARDS or x.itemsize < 4:
            return
        if not (dy.is_contiguous() and x.is_contiguous() and x.numel() and dy.numel()):
            return
        a, b = (tensor.view(-1, tensor.shape[-1]).t() for tensor in (dy, x))
        input_grad = needs[0] and on_cpu.plain_launch(on_cpu.prepare_transposed, layout, dy, values)
        weight_grad = needs[1] and on_cpu.plain_launch(on_cpu.prepare_sampled, layout, a, b)
        if input_grad is not None and weight_grad is not None:
            call = cls((dy, x, values), needs)
            call._input_grad, call._weight_grad, call._dx = input_grad, weight_grad, _spec_of(x)
            call._dvalues = tuple(values.shape), on_cpu.input_major_strides(*layout.block), x.dtype
            layout._derived[cls] = call

    def __call__(
        self, dy: Tensor, x: Tensor, values: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        dx = dvalues = None
        if self._input_grad:
            dx = empty_strided_cpu(*self._dx)
            self._input_grad.run(dx.data_ptr(), values.data_ptr(), dy.data_ptr())
        if self._weight_grad:
            dvalues = empty_strided_cpu(*self._dvalues)
            self._weight_grad.run(x.data_ptr(), dvalues.data_ptr(), dy.data_ptr())
        return dx, dvalues


class RepeatedMatmul(_RepeatedCall):
    """Matches `((alpha, beta), a, b, out)`. It has no layout, so it is found by the shapes."""

    _by_shapes: ClassVar[dict[object, "RepeatedMatmul"]] = {}
    _run: Callable[..., None]
    _result: _TensorSpec

    @classmethod
    def remember(
        cls,
        a: Tensor,
        b: Tensor,
        out: Tensor | None,
        factors: object,
        launch: DenseLaunch,
        result: Tensor,
    ) -> None:
        # The guards never pass a tensor that is given twice.
        if compat.HAS_GUARDS and result.nbytes < LARGE_RESULT and a.numel() and a is not b:
            call = cls((a, b) if out is None else (a, b, out), factors)
            call._run, call._result = launch.run, _spec_of(result)
            if len(cls._by_shapes) >= _MATMULS_KEPT:
                cls._by_shapes.clear()
            cls._by_shapes[a.shape, b.shape] = call

    @classmethod
    def try_call(cls, a: Any, b: Any, out: Any, alpha: Any, beta: Any) -> Tensor | None:
        """The product, or None if this call needs the usual checks."""
        is_plain = (
            PLAIN_TYPES.issuperset((type(a), type(b), type(out)))
            and type(alpha) is type(beta) is float
        )
        if not is_plain or a is None or b is None or a.is_nested or b.is_nested:
            return None
        call = cls._by_shapes.get((a.shape, b.shape))
        if call is None or not call.matches((alpha, beta), a, b, out):
            return None
        result: Tensor = empty_strided_cpu(*call._result) if out is None else out
        a_start, b_start, start = a.data_ptr(), b.data_ptr(), result.data_ptr()
        if out is not None:
            a_size, b_size, size = (span * call._itemsize for span in call._spans)
            overlaps = -size < start - a_start < a_size or -size < start - b_start < b_size
            if overlaps or (out.is_inference() and not torch.is_inference_mode_enabled()):
                return None
            torch.autograd.graph.increment_version(out)
        call._run(a_start, b_start, start, alpha, beta)
        return result
