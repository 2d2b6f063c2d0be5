"""Compiling a recorded launch for any GPU, with no GPU, and reading the result."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import triton

from blockwright.gpu.common.specialising import Variant, compile_variant
from blockwright.tuning.gpu_info import GpuInfo

_MATRIX_INSTRUCTION = re.compile(r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync|v_mfma)")
_SASS_LINE = re.compile(
    r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([\w.]+)([^;]*);", re.MULTILINE
)


class Loop(NamedTuple):
    """The machine instructions in one step of an innermost loop that multiplies matrices."""

    instructions: int
    warpgroup_products: int
    """Hopper's wgmma."""
    pipelined_loads: int
    """Asynchronous copies of 16 bytes."""
    narrow_loads: int
    """Loads of 2 bytes."""


class CompiledKernel(NamedTuple):
    name: str
    matrix_instructions: int
    shared_bytes: int
    registers: int
    spilled_bytes: int
    loops: list[Loop]
    """In the order of the code. They are read only for NVIDIA."""
    ir: str
    assembly: str


def _dump(cubin: bytes, option: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "kernel.cubin")).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, option, file]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _read_number(label: str, text: str) -> int:
    return int(re.findall(re.escape(label) + r" *(\d+)", text)[0])


def _find_loops(sass: str) -> Iterator[Loop]:
    code = [(int(address, 16), name, rest) for address, name, rest in _SASS_LINE.findall(sass)]
    products = [address for address, name, _ in code if "MMA" in name.partition(".")[0]]
    jumps = [
        (int(target[1], 16), address)
        for address, name, rest in code
        if name.startswith("BRA") and (target := re.search(r"0x([0-9a-f]+)", rest))
    ]
    loops = [(first, last) for first, last in jumps if any(first <= at < last for at in products)]
    for first, last in loops:
        if not any(first <= start and end < last for start, end in loops):
            names = [name for address, name, _ in code if first <= address <= last]
            yield Loop(
                len(names),
                sum(name.startswith("HGMMA") for name in names),
                sum(name.startswith("LDGSTS") and ".128" in name for name in names),
                sum(name.startswith("LDG.") and "16" in name for name in names),
            )


def compile_launch(variant: Variant, gpu: GpuInfo) -> CompiledKernel:
    compiled = compile_variant(variant, gpu)
    assembly, loops = compiled.asm["amdgcn" if gpu.is_amd else "ptx"], []
    if gpu.is_amd:
        registers = _read_number(".vgpr_count:", assembly)
        spilled = 4 * _read_number(".vgpr_spill_count:", assembly)
    else:
        # These kernels use the stack only for spills.
        usage = _dump(compiled.asm["cubin"], "--dump-resource-usage")
        registers, spilled = _read_number("REG:", usage), _read_number("STACK:", usage)
        loops = list(_find_loops(_dump(compiled.asm["cubin"], "--dump-sass")))
    count, metadata = len(_MATRIX_INSTRUCTION.findall(assembly)), compiled.metadata
    figures = count, metadata.shared, registers, spilled, loops
    return CompiledKernel(metadata.name, *figures, compiled.asm["ttgir"], assembly)
