"""Compiling a recorded launch for any GPU, with no GPU, and reading the result."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from blockwright.gpu.common.launch import RecordedLaunch, compiler_options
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


def _specialise(launch: RecordedLaunch) -> ASTSource:
    """Specialised as Triton would at a launch: on ones, and on multiples of 16."""
    constants: dict[Any, Any] = {}
    attributes: dict[tuple[int, ...], Any] = {}

    def type_of(argument: Any, path: tuple[int, ...]) -> Any:
        if isinstance(argument, tuple):
            types = [type_of(member, (*path, i)) for i, member in enumerate(argument)]
            return getattr(argument, "_make", tuple)(types)  # a named tuple keeps its fields
        if (
            argument is None
            or (type(argument) is int and argument == 1)
            or path[0] >= len(launch.arguments)
        ):
            constants[path] = argument
            return "constexpr"
        if isinstance(argument, float):
            return "fp32"
        if isinstance(argument, torch.Tensor) or argument % 16 == 0:
            attributes[path] = [["tt.divisibility", 16]]
        if isinstance(argument, torch.Tensor):
            return _POINTERS[argument.dtype]
        return "i32" if -(2**31) <= argument < 2**31 else "i64"

    names = launch.kernel.arg_names
    arguments = dict(zip(names, launch.arguments, strict=False)) | launch.constants
    signature = {name: type_of(arguments[name], (i,)) for i, name in enumerate(names)}
    return ASTSource(launch.kernel, signature, constants, attributes)


def _read_nvidia_usage(cubin: bytes) -> tuple[int, int]:
    """Registers, and bytes of stack, which these kernels use only for spills."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "kernel.cubin")).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return _read_number("REG:", usage), _read_number("STACK:", usage)


def _read_number(label: str, text: str) -> int:
    return int(re.findall(re.escape(label) + r" *(\d+)", text)[0])


def compile_launch(launch: RecordedLaunch, gpu: GpuInfo) -> CompiledKernel:
    if not isinstance(launch.kernel, triton.JITFunction):
        raise ValueError("kernels cannot be compiled while TRITON_INTERPRET is set")
    target = (
        GPUTarget("hip", gpu.isa, 64) if gpu.is_amd else GPUTarget("cuda", int(gpu.isa[3:]), 32)
    )
    compiled = triton.compile(_specialise(launch), target, compiler_options(gpu, launch.tile))
    assembly = compiled.asm["amdgcn" if gpu.is_amd else "ptx"]
    if gpu.is_amd:
        usage = (
            _read_number(".vgpr_count:", assembly),
            4 * _read_number(".vgpr_spill_count:", assembly),
        )
    else:
        usage = _read_nvidia_usage(compiled.asm["cubin"])
    count = len(_MATRIX_INSTRUCTION.findall(assembly))
    return CompiledKernel(
        compiled.metadata.name,
        count,
        compiled.metadata.shared,
        *usage,
        compiled.asm["ttgir"],
        assembly,
    )
