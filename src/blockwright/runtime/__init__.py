"""Loading and running a program. It needs neither PyTorch nor a compiler."""

from blockwright.core.errors import LayerError
from blockwright.runtime.futures import ProgramFuture
from blockwright.runtime.program import Program, assemble, load

__all__ = ["LayerError", "Program", "ProgramFuture", "assemble", "load"]
