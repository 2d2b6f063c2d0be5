"""Running a layout's last inference call again, with almost no Python.

A one-row product takes 10 us and flushes the interpreter from the cache, after which even the
remembered checks of `on_cpu` take longer than it did. The guards that `torch.compile` uses compare
types, shapes, strides, dtypes and the whole dispatch state (modes, transforms, autocast, tracing)
in one native call. They are private to PyTorch; without them, every call takes the usual route.
"""

from typing import Any

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch._C import _is_torch_function_mode_enabled
from torch.autograd import forward_ad, profiler

from blockwright.cpu.launch import Launch
from blockwright.layout import Layout
from blockwright.ops import machine

_guards: Any = torch._C._dynamo.guards
_empty = getattr(_guards, "_empty_strided_cpu", None)
_IS_AVAILABLE = _empty is not None and hasattr(_guards, "TensorGuards")


def _unguarded(activation: object, bias: Tensor | None) -> tuple[object, ...]:
    """All that decides a call's route and that the guards do not see."""
    return (
        activation,
        bias is None,
        get_num_threads(),
        is_grad_enabled(),
        _is_torch_function_mode_enabled(),
        profiler._is_profiler_enabled,
        forward_ad._current_level,
        machine.forks,
    )


def remember(
    layout: Layout,
    launch: Launch,
    reaches: tuple[int, ...],
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    activation: str | None,
    y: Tensor,
) -> None:
    if _IS_AVAILABLE:
        tensors = (x, values) if bias is None else (x, values, bias)
        guards = _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        result = tuple(y.shape), y.stride(), y.dtype
        state = _unguarded(activation, bias)
        layout._derived[linear] = state, guards.check, reaches, x.itemsize, result, launch.run


def linear(
    x: Tensor, values: Tensor, layout: Layout, bias: Tensor | None, activation: str | None
) -> Tensor | None:
    """The product, if this call is just like the one remembered."""
    try:
        state, check, reaches, itemsize, result, run = layout._derived[linear]
        # The guards abort the process on a nested tensor.
        if x.is_nested or values.is_nested or (bias is not None and bias.is_nested):
            return None
    except (KeyError, AttributeError):
        return None
    if state != _unguarded(activation, bias):
        return None
    if bias is None:
        if not check(x, values):
            return None
        bias_at = 0
    elif check(x, values, bias) and bias.untyped_storage().nbytes() >= itemsize * (
        bias.storage_offset() + reaches[3]
    ):
        bias_at = bias.data_ptr()
    else:
        return None
    if (
        x.untyped_storage().nbytes() < (x.storage_offset() + reaches[0]) * itemsize
        or values.untyped_storage().nbytes() < (values.storage_offset() + reaches[1]) * itemsize
    ):
        return None
    y: Tensor = _empty(*result)  # type: ignore[misc]
    run(x.data_ptr(), values.data_ptr(), y.data_ptr(), bias_at)
    return y
