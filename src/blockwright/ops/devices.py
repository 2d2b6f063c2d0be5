"""A tensor's device picks the kernels. Triton is imported when a GPU tensor first needs it."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol, cast

from torch import Tensor

from blockwright.core.extras import require
from blockwright.ops import on_cpu


def is_on_gpu(tensor: Tensor) -> bool:
    """PyTorch calls AMD's GPUs "cuda" too."""
    return tensor.is_cuda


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
