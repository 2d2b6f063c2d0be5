"""Which compiled variant of a kernel some arguments need, and compiling that.

Triton's own rule knows only multiples of 16, where 8 elements of 16 bits already make the widest
load. It also makes a variant for every kind of length, which decoding meets one after another.
"""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from blockwright.gpu.common.tiles import ALIGNMENT, GpuTile
from blockwright.tuning.gpu_info import GpuInfo

_MAX_REGISTERS = 255
_ELEMENT_TYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}


class Varying(int):
    """An argument, such as a length, whose value must not pick a variant."""


class Double(float):
    """An argument that is passed in 64 bits."""


class Variant(NamedTuple):
    kernel: Any
    kinds: tuple[Hashable, ...]
    """For each argument, what `classify` gives."""
    constants: tuple[tuple[str, Any], ...]
    tile: GpuTile


def _kind_of(argument: Any) -> Any:
    of_class = type(argument)
    if argument is None or (of_class is int and argument == 1):
        return argument
    if isinstance(argument, int):
        name = "i32" if -(2**31) <= argument < 2**31 else "i64"
        return f"{name}:{ALIGNMENT}" if of_class is int and not argument % ALIGNMENT else name
    if isinstance(argument, float):
        return "fp64" if of_class is Double else "fp32"
    if isinstance(argument, tuple):
        return of_class, classify(argument)
    return f"*{_ELEMENT_TYPES[argument.dtype]}{'' if argument.data_ptr() % 16 else ':16'}"


def classify(arguments: tuple[Any, ...]) -> tuple[Hashable, ...]:
    """Each argument's kind.

    That is None or 1, which become constants; or a type and a divisor, as in "i32:8"; or for a
    tuple, its class and its members' kinds.
    """
    return tuple(map(_kind_of, arguments))


def rebuild(of_class: Any, members: list[Any]) -> Any:
    """A tuple of this class. A named one keeps its fields."""
    return getattr(of_class, "_make", tuple)(members)


def generalise(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The same, but with no integer picking a variant."""
    return tuple(
        generalise(x) if isinstance(x, tuple) else Varying(x) if type(x) is int else x
        for x in arguments
    )


def _source(variant: Variant) -> ASTSource:
    names = variant.kernel.arg_names
    constants: dict[Any, Any] = {(names.index(name),): value for name, value in variant.constants}
    attributes: dict[tuple[int, ...], Any] = {}

    def type_of(kind: Any, path: tuple[int, ...]) -> Any:
        if isinstance(kind, tuple):
            of_class, members = kind
            return rebuild(of_class, [type_of(one, (*path, i)) for i, one in enumerate(members)])
        if not isinstance(kind, str):
            constants[path] = kind
            return "constexpr"
        name, _, divisor = kind.partition(":")
        if divisor:
            attributes[path] = [["tt.divisibility", int(divisor)]]
        return name

    types = [type_of(kind, (place,)) for place, kind in enumerate(variant.kinds)]
    types += ["constexpr"] * len(variant.constants)
    return ASTSource(variant.kernel, dict(zip(names, types, strict=True)), constants, attributes)


def compile_variant(variant: Variant, gpu: GpuInfo) -> Any:
    """Triton's `CompiledKernel`, which it also keeps on disk. This needs no GPU."""
    if not isinstance(variant.kernel, triton.JITFunction):
        raise ValueError("kernels cannot be compiled while TRITON_INTERPRET is set")
    options = {
        "num_warps": variant.tile.warps,
        "num_stages": variant.tile.stages,
        # A score must be rounded alike in every pass, which it is not if a product is fused.
        "enable_fp_fusion": False,
    }
    if gpu.is_amd:
        return triton.compile(_source(variant), GPUTarget("hip", gpu.isa, 64), options)
    # Unless it is given a limit, NVIDIA's assembler spills to get down to a round number.
    options["maxnreg"] = _MAX_REGISTERS
    return triton.compile(_source(variant), GPUTarget("cuda", int(gpu.isa[3:]), 32), options)


@functools.cache
def load_variant(variant: Variant, gpu: GpuInfo, device_index: int) -> tuple[Any, ...]:
    """The launcher, and the handle and metadata that it takes. The device must be current."""
    compiled = compile_variant(variant, gpu)
    # Reading `run` loads the code, which lasts for as long as `compiled` does.
    return compiled.run, compiled.function, compiled.packed_metadata, compiled
