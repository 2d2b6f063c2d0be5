"""Compiling a recorded launch for any card, with no GPU, and reading the result."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from blockwright.gpu.common.launch import RecordedLaunch, options
from blockwright.tuning.gpu_info import GpuInfo

_POINTERS = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
_MATRIX_INSTRUCTION = re.compile(r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync|v_mfma)")


class CompiledKernel(NamedTuple):
    name: str
    matrix_instructions: int
    shared_bytes: int
    registers: int
    spilled_bytes: int
    ir: str
    assembly: str


def _source(launch: RecordedLaunch) -> ASTSource:
    """Specialised as Triton would at a launch: on ones, and on multiples of 16."""
    constants: dict[Any, Any] = {}
    attributes: dict[tuple[int, ...], Any] = {}

    def type_of(own: Any, path: tuple[int, ...]) -> Any:
        if isinstance(own, tuple):
            return tuple(type_of(part, (*path, i)) for i, part in enumerate(own))
        if own is None or (type(own) is int and own == 1) or path[0] >= len(launch.arguments):
            constants[path] = own
            return "constexpr"
        if isinstance(own, float):
            return "fp32"
        if isinstance(own, torch.Tensor) or own % 16 == 0:
            attributes[path] = [["tt.divisibility", 16]]
        if isinstance(own, torch.Tensor):
            return _POINTERS[own.dtype]
        return "i32" if -(2**31) <= own < 2**31 else "i64"

    names = launch.kernel.arg_names
    given = dict(zip(names, launch.arguments, strict=False)) | launch.constants
    signature = {name: type_of(given[name], (i,)) for i, name in enumerate(names)}
    return ASTSource(launch.kernel, signature, constants, attributes)


def _nvidia_usage(cubin: bytes) -> tuple[int, int]:
    """Registers, and bytes of stack, which these kernels use only for spills."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "kernel.cubin")).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return _figure("REG:", usage), _figure("STACK:", usage)


def _figure(label: str, text: str) -> int:
    return int(re.findall(re.escape(label) + r" *(\d+)", text)[0])


def compile_launch(launch: RecordedLaunch, card: GpuInfo) -> CompiledKernel:
    if not isinstance(launch.kernel, triton.JITFunction):
        raise ValueError("kernels cannot be compiled while TRITON_INTERPRET is set")
    target = (
        GPUTarget("hip", card.isa, 64) if card.is_amd else GPUTarget("cuda", int(card.isa[3:]), 32)
    )
    built = triton.compile(_source(launch), target, options(card, launch.tile))
    assembly = built.asm["amdgcn" if card.is_amd else "ptx"]
    if card.is_amd:
        usage = _figure(".vgpr_count:", assembly), 4 * _figure(".vgpr_spill_count:", assembly)
    else:
        usage = _nvidia_usage(built.asm["cubin"])
    count = len(_MATRIX_INSTRUCTION.findall(assembly))
    return CompiledKernel(
        built.metadata.name, count, built.metadata.shared, *usage, built.asm["ttgir"], assembly
    )
