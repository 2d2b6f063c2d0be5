"""What a launcher needs to know of the device, and of its operands' types."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockwright.gpu.common.tiles import KNOWN_GPUS
from blockwright.tuning.gpu_info import GpuInfo

_INTERPRETER_GPU = KNOWN_GPUS["sm_90"]._replace(name="interpreter")

_assumed_gpu: ContextVar[GpuInfo | None] = ContextVar("assumed_gpu", default=None)


@contextmanager
def assume_gpu(gpu: GpuInfo) -> Iterator[None]:
    """Have the launchers choose their tiles for this GPU, wherever their tensors are."""
    token = _assumed_gpu.set(gpu)
    try:
        yield
    finally:
        _assumed_gpu.reset(token)


@functools.cache
def _query_gpu(device: torch.device) -> GpuInfo:
    if device.type != "cuda":
        return _INTERPRETER_GPU
    card: Any = torch.cuda.get_device_properties(device)
    is_amd = torch.version.hip is not None
    isa = card.gcnArchName.partition(":")[0] if is_amd else f"sm_{card.major}{card.minor}"
    shared = 64 << 10 if is_amd else card.shared_memory_per_block_optin
    sizes = shared, card.multi_processor_count, card.L2_cache_size
    return GpuInfo(isa, *sizes, card.name, triton.__version__)


def gpu_of(tensor: Tensor) -> GpuInfo:
    return _assumed_gpu.get() or _query_gpu(tensor.device)


def is_real(device: torch.device) -> bool:
    """False for the tensors that stand in for a GPU's in the interpreter, or while recording."""
    return device.type == "cuda"


def current_stream(device: torch.device) -> int:
    """Its handle, which is quicker to get than a `torch.cuda.Stream`."""
    return triton.runtime.driver.active.get_current_stream(device.index) if is_real(device) else 0


def is_capturing(device: torch.device) -> bool:
    """Whether launches go into a CUDA graph, which may replay them at any later time."""
    return is_real(device) and torch.cuda.is_current_stream_capturing()


def precision(operand: Tensor) -> str:
    """The `input_precision` of `tl.dot`, which matters only for fp32."""
    if operand.dtype is not torch.float32 or torch.backends.cuda.matmul.fp32_precision != "tf32":
        return "ieee"
    gpu = gpu_of(operand)
    return "tf32" if not gpu.is_amd or gpu.isa == "gfx942" else "ieee"


def index_type(*elements: int) -> Any:
    """32-bit offsets take half the registers, so they serve wherever they reach."""
    return tl.int64 if max(elements) >= 2**31 else tl.int32


def span(tensor: Tensor) -> int:
    """How many elements lie from its first to its last."""
    sides = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum(max(size - 1, 0) * step for size, step in sides)


def sum_type(operand: Tensor) -> Any:
    return tl.float64 if operand.dtype is torch.float64 else tl.float32
