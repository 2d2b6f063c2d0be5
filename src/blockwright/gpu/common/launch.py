"""Starting a kernel, and what a launcher needs to know of the device."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockwright.gpu.common.tiles import KNOWN_GPUS, GpuTile
from blockwright.tuning.gpu_info import GpuInfo

_MAX_REGISTERS = 255
_INTERPRETER_GPU = KNOWN_GPUS["sm_90"]._replace(name="interpreter")


class RecordedLaunch(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]
    constants: dict[str, Any]
    tile: GpuTile


_recording: ContextVar[tuple[GpuInfo, list[RecordedLaunch]] | None] = ContextVar(
    "recording", default=None
)


@contextmanager
def record_launches(gpu: GpuInfo) -> Iterator[list[RecordedLaunch]]:
    """What launchers would start on this GPU. Nothing runs."""
    launches: list[RecordedLaunch] = []
    token = _recording.set((gpu, launches))
    try:
        yield launches
    finally:
        _recording.reset(token)


@functools.cache
def _query_gpu(device: torch.device) -> GpuInfo:
    if device.type != "cuda":
        return _INTERPRETER_GPU
    properties: Any = torch.cuda.get_device_properties(device)
    is_amd = torch.version.hip is not None
    isa = (
        properties.gcnArchName.partition(":")[0]
        if is_amd
        else f"sm_{properties.major}{properties.minor}"
    )
    shared = 64 << 10 if is_amd else properties.shared_memory_per_block_optin
    return GpuInfo(
        isa, shared, properties.multi_processor_count, properties.name, triton.__version__
    )


def gpu_of(tensor: Tensor) -> GpuInfo:
    recording = _recording.get()
    return recording[0] if recording else _query_gpu(tensor.device)


def precision(operand: Tensor) -> str:
    """The `input_precision` of `tl.dot`, which matters only for fp32."""
    gpu = gpu_of(operand)
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    has_tf32 = not gpu.is_amd or gpu.isa == "gfx942"
    return "tf32" if operand.dtype is torch.float32 and allows_tf32 and has_tf32 else "ieee"


def index_type(*tensors: Tensor | None) -> Any:
    """32-bit offsets take half the registers, so they serve wherever they reach."""
    elements = (t.untyped_storage().nbytes() // t.itemsize for t in tensors if t is not None)
    return tl.int64 if max(elements) >= 2**31 else tl.int32


def sum_type(operand: Tensor) -> Any:
    return tl.float64 if operand.dtype is torch.float64 else tl.float32


def compiler_options(gpu: GpuInfo, tile: GpuTile) -> dict[str, Any]:
    """The options for Triton's compiler."""
    common = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}
    # Unless it is given a limit, NVIDIA's assembler spills to get down to a round number.
    return common if gpu.is_amd else common | {"maxnreg": _MAX_REGISTERS}


def start(kernel: Any, programs: int, tile: GpuTile, *arguments: Any, **constants: Any) -> None:
    """The first argument is a tensor on the device."""
    if recording := _recording.get():
        recording[1].append(RecordedLaunch(kernel, arguments, constants, tile))
    elif programs:
        device = arguments[0].device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            kernel[(programs,)](
                *arguments, **constants, **compiler_options(_query_gpu(device), tile)
            )
