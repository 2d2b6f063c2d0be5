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

_MOST_REGISTERS = 255
_INTERPRETED = KNOWN_GPUS["sm_90"]._replace(name="interpreter")


class RecordedLaunch(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]
    constants: dict[str, Any]
    tile: GpuTile


_recording: ContextVar[tuple[GpuInfo, list[RecordedLaunch]] | None] = ContextVar(
    "recording", default=None
)


@contextmanager
def record_launches(card: GpuInfo) -> Iterator[list[RecordedLaunch]]:
    """What launchers would start on this card. Nothing runs."""
    launches: list[RecordedLaunch] = []
    token = _recording.set((card, launches))
    try:
        yield launches
    finally:
        _recording.reset(token)


@functools.cache
def _card(device: torch.device) -> GpuInfo:
    if device.type != "cuda":
        return _INTERPRETED
    about: Any = torch.cuda.get_device_properties(device)
    is_amd = torch.version.hip is not None
    isa = about.gcnArchName.partition(":")[0] if is_amd else f"sm_{about.major}{about.minor}"
    shared = 64 << 10 if is_amd else about.shared_memory_per_block_optin
    return GpuInfo(isa, shared, about.multi_processor_count, about.name, triton.__version__)


def gpu_of(tensor: Tensor) -> GpuInfo:
    recording = _recording.get()
    return recording[0] if recording else _card(tensor.device)


def precision(operand: Tensor) -> str:
    """Of `tl.dot`, where it matters only for fp32."""
    card = gpu_of(operand)
    allows = torch.backends.cuda.matmul.fp32_precision == "tf32"
    has_it = not card.is_amd or card.isa == "gfx942"
    return "tf32" if operand.dtype is torch.float32 and allows and has_it else "ieee"


def index_type(*tensors: Tensor | None) -> Any:
    """32-bit offsets take half the registers, so they serve wherever they reach."""
    elements = (
        own.untyped_storage().nbytes() // own.itemsize for own in tensors if own is not None
    )
    return tl.int64 if max(elements) >= 2**31 else tl.int32


def sum_type(operand: Tensor) -> Any:
    return tl.float64 if operand.dtype is torch.float64 else tl.float32


def options(card: GpuInfo, tile: GpuTile) -> dict[str, Any]:
    """For Triton's compiler."""
    common = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}
    # Unless it is given a limit, NVIDIA's assembler spills to get down to a round number.
    return common if card.is_amd else common | {"maxnreg": _MOST_REGISTERS}


def start(kernel: Any, programs: int, tile: GpuTile, *arguments: Any, **constants: Any) -> None:
    """The first argument is a tensor on the device."""
    if recording := _recording.get():
        recording[1].append(RecordedLaunch(kernel, arguments, constants, tile))
    elif programs:
        device = arguments[0].device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            kernel[(programs,)](*arguments, **constants, **options(_card(device), tile))
