"""Running an earlier eager call again, with almost no Python.

A small product takes 10 us and flushes the interpreter from the cache, after which even the
remembered checks of `on_cpu` take longer than it did. The guards that `torch.compile` uses compare
types, shapes, strides, dtypes and the whole dispatch state (modes, transforms, autocast, tracing)
in one native call. They are private to PyTorch; without them, every call takes the usual route.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch._C import _is_torch_function_mode_enabled
from torch.autograd import forward_ad, profiler

from blockwright.cpu.common.launch import LARGE_RESULT
from blockwright.cpu.dense.launch import DenseLaunch
from blockwright.cpu.sparse.launch import SparseLaunch
from blockwright.layout import Layout
from blockwright.ops import machine, on_cpu
from blockwright.ops.checks import PLAIN_TYPES

_guards: Any = torch._C._dynamo.guards
_empty: Any = getattr(_guards, "_empty_strided_cpu", None)
_IS_AVAILABLE = _empty is not None and hasattr(_guards, "TensorGuards")
_MATMULS_KEPT = 256


class _Repeat:
    """Recognises a call like an earlier one that passed every check."""

    def __init__(self, tensors: Sequence[Tensor], options: object) -> None:
        guards = _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._check, self._state = guards.check, self._unguarded(options)
        self._count, self._itemsize = len(tensors), tensors[0].itemsize
        self._reaches = tuple(map(on_cpu.reach, tensors))

    @staticmethod
    def _unguarded(options: object) -> tuple[object, ...]:
        return (
            options,
            get_num_threads(),
            is_grad_enabled(),
            _is_torch_function_mode_enabled(),
            profiler._is_profiler_enabled,
            forward_ad._current_level,
            machine.forks,
        )

    def matches(self, options: object, a: Tensor, b: Tensor, c: Tensor | None) -> bool:
        if self._state != self._unguarded(options) or self._count != (2 if c is None else 3):
            return False
        try:
            # The guards abort the process on a nested tensor.
            if a.is_nested or b.is_nested or (c is not None and c.is_nested):
                return False
        except AttributeError:
            return False
        reaches, size = self._reaches, self._itemsize
        return (
            (self._check(a, b) if c is None else self._check(a, b, c))
            and a.untyped_storage().nbytes() >= (a.storage_offset() + reaches[0]) * size
            and b.untyped_storage().nbytes() >= (b.storage_offset() + reaches[1]) * size
            and (
                c is None
                or c.untyped_storage().nbytes() >= (c.storage_offset() + reaches[2]) * size
            )
        )


_Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


def _form(result: Tensor) -> _Form:
    return tuple(result.shape), result.stride(), result.dtype


class Forward(_Repeat):
    """Matches `(activation, x, values, bias)`."""

    records_gradients: bool
    _run: Callable[[int, int, int, int], None]
    _y: _Form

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
        ready = on_cpu.plain_launch(on_cpu.prepare_linear, layout, x, values, bias, activation)
        if _IS_AVAILABLE and ready is not None:
            again = cls((x, values) if bias is None else (x, values, bias), activation)
            again._run, again._y, again.records_gradients = ready.run, _form(y), y.requires_grad
            layout._derived[cls] = again

    def __call__(self, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        y: Tensor = _empty(*self._y)
        self._run(
            x.data_ptr(), values.data_ptr(), y.data_ptr(), 0 if bias is None else bias.data_ptr()
        )
        return y


class Backward(_Repeat):
    """Matches `(needs, dy, x, values)`, where `needs` says which gradients are wanted."""

    _of_x: SparseLaunch | Literal[False]
    _of_values: SparseLaunch | Literal[False]
    _dx: _Form
    _dvalues: _Form

    @classmethod
    def remember(
        cls, layout: Layout, needs: Sequence[bool], dy: Tensor, x: Tensor, values: Tensor
    ) -> None:
        # 16-bit weight gradients are summed elsewhere and then rounded.
        plain = dy.is_contiguous() and x.is_contiguous() and x.numel() and x.itemsize >= 4
        if not (_IS_AVAILABLE and plain and dy.numel()):
            return
        a, b = (tensor.view(-1, tensor.shape[-1]).t() for tensor in (dy, x))
        of_x = needs[0] and on_cpu.plain_launch(on_cpu.prepare_transposed, layout, dy, values)
        of_values = needs[1] and on_cpu.plain_launch(on_cpu.prepare_sampled, layout, a, b)
        if of_x is not None and of_values is not None:
            again = cls((dy, x, values), needs)
            again._of_x, again._of_values = of_x, of_values
            again._dx = _form(x)
            again._dvalues = tuple(values.shape), on_cpu.input_major(*layout.block), x.dtype
            layout._derived[cls] = again

    def __call__(
        self, dy: Tensor, x: Tensor, values: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        dx = dvalues = None
        if self._of_x:
            dx = _empty(*self._dx)
            self._of_x.run(dx.data_ptr(), values.data_ptr(), dy.data_ptr())
        if self._of_values:
            dvalues = _empty(*self._dvalues)
            self._of_values.run(x.data_ptr(), dvalues.data_ptr(), dy.data_ptr())
        return dx, dvalues


class Matmul(_Repeat):
    """Matches `((alpha, beta), a, b, out)`. It has no layout, so it is found by the shapes."""

    _known: ClassVar[dict[object, "Matmul"]] = {}
    _run: Callable[..., None]
    _result: _Form

    @classmethod
    def remember(
        cls,
        a: Tensor,
        b: Tensor,
        out: Tensor | None,
        factors: object,
        ready: DenseLaunch,
        result: Tensor,
    ) -> None:
        # The guards never pass a tensor that is given twice.
        if _IS_AVAILABLE and result.nbytes < LARGE_RESULT and a.numel() and a is not b:
            again = cls((a, b) if out is None else (a, b, out), factors)
            again._run, again._result = ready.run, _form(result)
            if len(cls._known) >= _MATMULS_KEPT:
                cls._known.clear()
            cls._known[a.shape, b.shape] = again

    @classmethod
    def attempt(cls, a: Any, b: Any, out: Any, alpha: Any, beta: Any) -> Tensor | None:
        """The product, or None if this call needs the usual checks."""
        is_plain = (
            PLAIN_TYPES.issuperset((type(a), type(b), type(out)))
            and type(alpha) is type(beta) is float
        )
        if not is_plain or a is None or b is None or a.is_nested or b.is_nested:
            return None
        again = cls._known.get((a.shape, b.shape))
        if again is None or not again.matches((alpha, beta), a, b, out):
            return None
        result: Tensor = _empty(*again._result) if out is None else out
        a_at, b_at, start = a.data_ptr(), b.data_ptr(), result.data_ptr()
        if out is not None:
            a_size, b_size, size = (reach * again._itemsize for reach in again._reaches)
            overlaps = -size < start - a_at < a_size or -size < start - b_at < b_size
            if overlaps or (out.is_inference() and not torch.is_inference_mode_enabled()):
                return None
            torch.autograd.graph.increment_version(out)
        again._run(a_at, b_at, start, alpha, beta)
        return result
