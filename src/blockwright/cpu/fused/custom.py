"""Users' own code as a step of a program: a NumPy function, or a kernel that they generate.

Both are called with the step's record, and then with each tensor's address and sizes.
"""

import ctypes
import hashlib
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from blockwright.jit import kernel, target
from blockwright.jit.builder import Builder
from blockwright.jit.call import add_task_parameters
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar
from blockwright.jit.streams import StepRecord
from blockwright.jit.values import Index, Value

KERNEL_TYPE = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64, ctypes.c_int64)

_KEPT_FAILURES = 1024


class KernelTensor:
    """A contiguous operand or result, as a generated kernel sees it.

    Attributes:
        shape: A size for each axis. These are values of the kernel, since it serves every shape.
        size: The number of elements.
    """

    def __init__(self, start: Pointer, shape: Sequence[Value]) -> None:
        self._start, self.shape = start, tuple(shape)
        self.size = start.k.index(math.prod(shape))

    def _count_from(self, offset: Index, count: Index | None) -> Value:
        k = self._start.k
        left = (self.size - offset).where(k.index(offset) >= 0, 0)
        return (left if count is None else left.at_most(count)).at_least(0)

    def load(self, offset: Index, lanes: int = 1, count: Index | None = None) -> Value:
        """Read neighbouring elements as a vector. Any that are outside the tensor read as zero.

        Args:
            offset: The number of the first, in row-major order.
            lanes: The length of the vector.
            count: The most to read. The lanes after those are zero.

        Returns:
            The vector.
        """
        return (self._start + offset).load_first(self._count_from(offset, count), lanes)

    def store(self, offset: Index, value: Value, count: Index | None = None) -> None:
        """Write a vector to neighbouring elements. Nothing is written outside the tensor.

        Args:
            offset, count: As `load` takes them.
            value: The vector, in the tensor's dtype.
        """
        (self._start + offset).store_first(self._count_from(offset, count), value)


@dataclass(frozen=True)
class UserKernel:
    write: Callable[..., object] = field(repr=False)
    tensors: tuple[tuple[Scalar, int], ...]
    """The element and the rank of each."""
    digest: str = ""
    """Of its code, which keys the disk cache, since the user may edit the function."""
    name = "custom"

    def emit(self, k: Builder) -> None:
        arguments, _, _ = add_task_parameters(k)
        words = (arguments[number] for number in itertools.count(1))
        tensors = [
            KernelTensor(Pointer(next(words), element), list(itertools.islice(words, rank)))
            for element, rank in self.tensors
        ]
        self.write(k, *tensors)

    def with_digest(self) -> "UserKernel":
        code = kernel.generate(self, target.current())
        return replace(self, digest=hashlib.sha256(code.encode()).hexdigest())

    def run(self, arrays: Sequence[np.ndarray]) -> None:
        """Outside any program. The arrays are contiguous."""
        words = [0, *(word for array in arrays for word in (array.ctypes.data, *array.shape))]
        function = KERNEL_TYPE(kernel.load(self, target.current()))
        function((ctypes.c_int64 * len(words))(*words), 0, 0)


class PythonCall:
    """A function of arrays, which it finds at the addresses that follow the step and its `key`."""

    def __init__(self, run: Callable[..., object], types: Sequence[tuple[Any, Any]]) -> None:
        self._run, self._types, self.key = run, types, next(_numbers)
        _calls[self.key] = self

    def __call__(self, arguments: Any) -> None:
        arrays = []
        for number, (dtype, shape) in enumerate(self._types, 2):
            size = math.prod(shape) * np.dtype(dtype).itemsize
            memory = (ctypes.c_byte * size).from_address(arguments[number])
            arrays.append(np.frombuffer(memory, dtype).reshape(shape))
        self._run(*arrays)

    def explain(self, number: int) -> str:
        """A plan keeps this method, and so the call, alive."""
        return _failures.get(number, "its function failed")


_numbers = itertools.count(1)
_calls: weakref.WeakValueDictionary[int, PythonCall] = weakref.WeakValueDictionary()
_failures: dict[int, str] = {}


def _call_python(arguments: Any, task: int, member: int) -> None:
    try:
        _calls[arguments[1]](arguments)
    except BaseException as error:  # nothing can be raised through native code
        step = (ctypes.c_int64 * len(StepRecord._fields)).from_address(arguments[0])
        step[:2] = [arguments[0], (number := next(_numbers))]
        _failures[number] = str(error) or repr(error)
        for old in list(_failures)[:-_KEPT_FAILURES]:
            _failures.pop(old, None)


_callback = KERNEL_TYPE(_call_python)
CALL_PYTHON = ctypes.cast(_callback, ctypes.c_void_p).value or 0
