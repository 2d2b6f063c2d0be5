"""Reading a kernel's assembly: its busiest loop, and what that spends its time on."""

import re
from collections import Counter
from dataclasses import dataclass

from blockwright.jit import compiler
from blockwright.jit.kernel import Kernel, build
from blockwright.jit.target import Target

_LABEL = re.compile(r"^(\.?L\w+):")
# Without FMA instructions, each multiplication stands for one.
_FMA = re.compile(r"vfn?madd|fmla|fmadd|mul[ps][sd]|vdpbf16ps|bfdot")
_ARITHMETIC = re.compile(
    r"v?(fn?madd|(mul|add|sub)[ps][sd])|f(mla|madd|mul|add|sub)|vdpbf16ps|bfdot"
)
_VECTOR_REGISTER = re.compile(r"(?:%[xyz]mm|\b[vqsdh])(\d+)\b")
_STACK = re.compile(r"\(%rsp[,)]|\[sp[,\]]")

# What a recent core does in a cycle, and the cycles that an FMA's result takes.
_FMA_UNITS, _LOADS, _STORES, _INSTRUCTIONS, _FMA_LATENCY = 2, 2, 1, 6, 4


def _memory_accesses(line: str) -> tuple[int, int]:
    """An instruction's loads and stores."""
    if "[" in line and line.startswith(("ld", "st")):
        count = 2 if line[2] == "p" else 1
        return (count, 0) if line.startswith("ld") else (0, count)
    if "(" not in line or line.startswith(("lea", "prefetch", "nop")):
        return 0, 0
    return (0, 1) if line.endswith(")") and not line.startswith(("cmp", "test")) else (1, 0)


def _bytes_wide(fma: str) -> int:
    name = fma.split()[0]
    if name.endswith(("ss", "sd")) or not re.search(r"%|\.\d[sd]", fma):
        return 8 if name.endswith("sd") or re.search(r"\bd\d", fma) else 4
    return 64 if "%zmm" in fma else 32 if "%ymm" in fma else 8 if ".2s" in fma else 16


@dataclass(frozen=True)
class LoopListing:
    instructions: tuple[str, ...]

    @property
    def _fmas(self) -> list[str]:
        return [line for line in self.instructions if _FMA.match(line)]

    @property
    def fmas(self) -> int:
        return len(self._fmas)

    @property
    def loads(self) -> int:
        return sum(_memory_accesses(line)[0] for line in self.instructions)

    @property
    def stores(self) -> int:
        return sum(_memory_accesses(line)[1] for line in self.instructions)

    @property
    def registers(self) -> int:
        """How many vector registers it uses."""
        return len({n for line in self.instructions for n in _VECTOR_REGISTER.findall(line)})

    @property
    def spills(self) -> int:
        """Instructions that move a vector register to or from the stack."""
        return sum(
            bool(_STACK.search(line) and _VECTOR_REGISTER.search(line))
            for line in self.instructions
        )

    def bound(self, target: Target) -> tuple[float, str]:
        """The share of the FMA peak that these instructions allow from L1, and what limits it."""
        arithmetic = sum(bool(_ARITHMETIC.match(line)) for line in self.instructions)
        results = Counter(_VECTOR_REGISTER.findall(line)[-target.is_x86] for line in self._fmas)
        # Sums that are stored in each turn do not wait for the last turn's.
        carries = not self.stores and not any(line.startswith("mul") for line in self._fmas)
        cycles = {
            "arithmetic": arithmetic / _FMA_UNITS,
            "loads": self.loads / _LOADS,
            "stores": self.stores / _STORES,
            "instructions": len(self.instructions) / _INSTRUCTIONS,
            "latency": _FMA_LATENCY * self.fmas / max(len(results), 1) * carries,
        }
        limit = max(cycles, key=cycles.__getitem__)
        full_vectors = sum(map(_bytes_wide, self._fmas)) / target.vector_bytes
        return full_vectors / _FMA_UNITS / cycles[limit], limit


def assembly(kernel: Kernel, target: Target) -> str:
    return compiler.to_assembly(build(kernel, target).finish(), target)


def busiest_loop(text: str) -> LoopListing:
    """The stretch between two labels or jumps that has the most FMAs: a loop's body, if not all."""
    stretches: list[list[str]] = [[]]
    for line in map(str.strip, text.splitlines()):
        if _LABEL.match(line):
            stretches.append([])
        elif line and not line.startswith((".", "#", "//")):
            stretches[-1].append(line)
            if re.search(r"\s\.?LBB\w+$", line):
                stretches.append([])
    return max((LoopListing(tuple(lines)) for lines in stretches), key=lambda loop: loop.fmas)
