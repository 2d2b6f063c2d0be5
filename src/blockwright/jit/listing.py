"""Reading a kernel's assembly: its innermost loops, and what they spend their time on."""

import re
from dataclasses import dataclass

from blockwright.jit import compiler, kernel
from blockwright.jit.target import Target

_LABEL = re.compile(r"^(\.?L\w+):")
_FMA = re.compile(r"^(vfn?madd|fmla|fmadd)")
_VECTOR_REGISTER = re.compile(r"%[xyz]mm\d+|\b[vqsd]\d+\b")
_STACK = re.compile(r"\(%rsp[,)]|\[sp[,\]]")


@dataclass(frozen=True)
class Loop:
    instructions: tuple[str, ...]

    @property
    def fmas(self) -> int:
        return sum(bool(_FMA.match(line)) for line in self.instructions)

    @property
    def spills(self) -> int:
        """Instructions that move a vector register to or from the stack."""
        return sum(
            bool(_STACK.search(line) and _VECTOR_REGISTER.search(line))
            for line in self.instructions
        )


def assembly(code: kernel.Kernel, target: Target) -> str:
    return compiler.to_assembly(kernel.generate(code, target), target)


def innermost_loops(text: str) -> list[Loop]:
    """The runs of instructions that end by jumping back to their own start."""
    loops, label, body = [], None, list[str]()
    for line in map(str.strip, text.splitlines()):
        if found := _LABEL.match(line):
            label, body = found[1], []
        elif line and not line.startswith((".", "#", "//")):
            body.append(line)
            if label is not None and line.split()[-1] == label:
                loops.append(Loop(tuple(body)))
    return loops
