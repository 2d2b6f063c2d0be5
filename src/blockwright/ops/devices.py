"""A tensor's device picks the kernels. Triton is imported when a GPU tensor first needs it."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from blockwright.core.extras import require
from blockwright.ops import on_cpu


def is_on_gpu(tensor: Tensor) -> bool:
    """PyTorch calls AMD's GPUs "cuda" too."""
    return tensor.is_cuda


def require_gpu(name: str, option: str) -> torch.device:
    """The GPU that the user gave as this `option`, once it is known to be usable."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type != "cuda":
        raise ValueError(f"{option} must be cpu, cuda or cuda:N, got {name!r}")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"{option} {name} cannot be used: PyTorch sees {torch.cuda.device_count()} GPUs"
        )
    require("triton", extra="gpu", purpose=f"{option} {name}")
    return torch.device(
        "cuda", torch.cuda.current_device() if device.index is None else device.index
    )


def require_dtype(name: str | torch.dtype, option: str) -> torch.dtype:
    name = str(name).removeprefix("torch.")
    if name not in ("bfloat16", "float16", "float32"):
        raise ValueError(f"{option} must be bfloat16, float16 or float32 on a GPU, got {name!r}")
    return cast(torch.dtype, getattr(torch, name))


@functools.cache
def gpu_module(name: str) -> Any:
    require("triton", extra="gpu", purpose="a tensor on a GPU")
    return import_module(f"blockwright.ops.{name}")


class ProductKernels(Protocol):
    """What `on_cpu` and `on_gpu` both have."""

    @property
    def linear(self) -> Callable[..., Tensor]: ...
    @property
    def transposed_linear(self) -> Callable[..., Tensor]: ...
    @property
    def sampled_matmul(self) -> Callable[..., Tensor]: ...


def products(operand: Tensor) -> ProductKernels:
    return cast(ProductKernels, gpu_module("on_gpu")) if is_on_gpu(operand) else on_cpu
