"""What the dense and packed products need to know of an array, whichever library's it is."""

import functools
import os
from typing import Any, Protocol

import numpy as np

from blockwright.cpu.common import checks
from blockwright.cpu.common.dtypes import SCALARS, name_of
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.common.view import View
from blockwright.jit import native_pool, target
from blockwright.jit.cpus import usable_cpus
from blockwright.jit.scalars import Scalar


class ArrayBackend(Protocol):
    def common_type(self, **arrays: Any) -> Scalar:
        """Check that these are arrays that kernels can take, and all of one type."""
        ...

    def view(self, array: Any) -> View | None:
        """None if the memory does not simply hold the elements, a whole number of them apart."""
        ...

    def address(self, array: Any) -> int: ...
    def empty(self, shape: tuple[int, ...], like: Any) -> Any: ...
    def machine(self) -> Machine: ...


def contiguous_copy(backend: ArrayBackend, array: Any) -> Any:
    copy = backend.empty(tuple(array.shape), array)
    copy[...] = array
    return copy


@functools.cache
def _cpus_of(process: int) -> int:
    return usable_cpus()


def this_machine(threads: int | None = None) -> Machine:
    return Machine(target.current(), native_pool.shared_pool(), threads or _cpus_of(os.getpid()))


class NumpyBackend:
    def common_type(self, **arrays: Any) -> Scalar:
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
                raise TypeError(f"{name} must be a NumPy array, got {type(array).__name__}")
        dtypes = {name: name_of(array.dtype) for name, array in arrays.items()}
        return checks.common_type(dtypes, SCALARS)

    def view(self, array: np.ndarray) -> View | None:
        size = array.itemsize
        if array.size == 0:  # NumPy gives these strides of zero
            return View(SCALARS[name_of(array.dtype)], array.shape, (1,) * array.ndim)
        if any(stride % size for stride in array.strides):
            return None
        strides = tuple(stride // size for stride in array.strides)
        return View(SCALARS[name_of(array.dtype)], array.shape, strides)

    def address(self, array: np.ndarray) -> int:
        return array.ctypes.data

    def empty(self, shape: tuple[int, ...], like: np.ndarray) -> np.ndarray:
        return np.empty(shape, like.dtype)

    def machine(self) -> Machine:
        return this_machine()


NUMPY = NumpyBackend()
