"""A C expression that tells whether the CPU can run a target's code."""

from blockwright.jit.target import Target

_EAX, _EBX, _ECX, _EDX = range(4)
# All that LLVM may use for our kernels, by their names there: CPUID's leaf, subleaf and register,
# and then each one's bit.
_X86_BITS = {
    (1, 0, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22}
    | {"popcnt": 23, "avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17}
    | {"avx512ifma": 21, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11}
    | {"avx512bitalg": 12, "avx512vpopcntdq": 14},
    (7, 0, _EDX): {"amx-bf16": 22, "avx512fp16": 23, "amx-tile": 24, "amx-int8": 25},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
    (7, 1, _EDX): {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10, "avx10.2": 19}
    | {"egpr": 21},
    (0x80000001, 0, _ECX): {"lzcnt": 5, "sse4a": 6, "prfchw": 8},
}
# The registers that the operating system must save, as bits of XCR0.
_X86_STATES = {"avx": 0x6, "avx512f": 0xE6, "amx-tile": 0x60000, "egpr": 0x80000}
_ARM_BITS = {
    "AT_HWCAP": {"lse": 8, "fullfp16": 9, "rdm": 12, "rcpc": 15, "dotprod": 20, "sve": 22},
    "AT_HWCAP2": {"sve2": 1, "i8mm": 13, "bf16": 14},
}


def _mask(target: Target, bits: dict[str, int]) -> int:
    return sum(1 << bit for feature, bit in bits.items() if target.has(feature))


def write_cpu_check(target: Target, name: str) -> str:
    """It calls the helpers of `library.h.in`, whose names begin with `name`."""
    if target.is_arm:
        masks = {key: _mask(target, bits) for key, bits in _ARM_BITS.items()}
        terms = [f"!(~getauxval({key}) & {mask:#x})" for key, mask in masks.items() if mask]
    else:
        terms = [
            f"{name}_has_cpuid({leaf:#x}, {subleaf}, {register}, {_mask(target, bits):#x})"
            for (leaf, subleaf, register), bits in _X86_BITS.items()
            if _mask(target, bits)
        ]
        terms += [
            f"{name}_is_saved({mask:#x})" for key, mask in _X86_STATES.items() if target.has(key)
        ]
        terms += [f"{name}_may_use_tiles()"] * target.has("amx-tile")
    return "\n        && ".join(terms) or "1"
