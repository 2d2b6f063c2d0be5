"""Arrays that touch a page which can be neither read nor written."""

import ctypes
import mmap
from types import SimpleNamespace
from unittest import mock

import numpy as np

from blockwright.jit import scratch

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
PAGE = mmap.PAGESIZE


def poisoned(shape, dtype, *, at_end):
    """An array of NaNs that ends just before a guard page, or else starts just after one."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    inner = -(-size // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * PAGE), np.uint8)
    memory[:] = 0xFF
    for guard in (0, PAGE + inner):
        assert _mprotect(memory.ctypes.data + guard, PAGE, 0) == 0
    first = PAGE + (inner - size if at_end else 0)
    return memory[first : first + size].view(dtype).reshape(shape)


def guarded_scratch(*, at_end):
    """Within this context, each call's scratch is poisoned and touches a guard page."""

    def borrow(size):
        memory = poisoned(size, np.uint8, at_end=at_end)
        return SimpleNamespace(address=memory.ctypes.data, memory=memory)

    return mock.patch.object(scratch, "borrow", borrow)


def guarded(array, *, at_end, gap=0):
    """A copy of `array` against a guard page, with `gap` NaNs between its rows."""
    if not gap or array.size == 0:
        copy = poisoned(array.shape, array.dtype, at_end=at_end)
    else:
        rows, cols = array.shape
        flat = poisoned(rows * (cols + gap) - gap, array.dtype, at_end=at_end)
        strides = (cols + gap) * array.itemsize, array.itemsize
        copy = np.ndarray(array.shape, array.dtype, flat.view(np.uint8), strides=strides)
    copy[...] = array
    return copy
