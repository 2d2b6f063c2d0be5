"""Plans as tables that hold no address: each word is an offset from one of a few *bases*."""

import ctypes
import mmap
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from blockwright.formats.mapped import ALIGNMENT
from blockwright.jit.call import CallHeader
from blockwright.program.unpadding import TokenTables
from blockwright.runtime.plan import REQUEST_WORDS, Plan

TOKEN_TABLES = len(TokenTables._fields)
_KERNEL, _POOL = map(CallHeader._fields.index, ("kernel", "pool"))


class Base(IntEnum):
    """After `ARRAYS` come the inputs, the outputs, the token tables, and then the kernels."""

    ZERO = 0
    TABLE = 1
    WORKSPACE = 2
    FILE = 3
    CONSTANTS = 4
    POOL = 5
    SPARE_THREADS = 6
    ARRAYS = 7


class LinkedPlan(NamedTuple):
    first_word: int
    words: int


class Linker:
    """What is not in the file, such as a weight's row sums, is gathered in `constants`."""

    def __init__(self, inputs: int, outputs: int, file_bytes: int, dispatch: int) -> None:
        """`dispatch` is the number of the pool's kernel."""
        self._inputs, self._outputs, self._file_bytes = inputs, outputs, file_bytes
        self.first_kernel, self._dispatch = Base.ARRAYS + inputs + outputs + TOKEN_TABLES, dispatch
        self.words, self.bases, self.constants = list[int](), list[int](), bytearray()
        self._by_content, self._by_address = dict[bytes, int](), dict[tuple[int, int], int]()

    def _find_file(self, array: np.ndarray) -> int | None:
        """Where the file is mapped, if the array lies in it."""
        owner: Any = array
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        is_file = isinstance(owner, mmap.mmap) and len(owner) == self._file_bytes
        return np.frombuffer(owner, np.uint8).ctypes.data if is_file else None

    def _locate(self, array: np.ndarray, address: int) -> tuple[Base, int]:
        if (start := self._find_file(array)) is not None:
            return Base.FILE, address - start
        low, high = byte_bounds(array)
        if (low, high) not in self._by_address:
            data = ctypes.string_at(low, high - low)
            if data not in self._by_content:
                self._by_content[data] = len(self.constants)
                self.constants += data + bytes(-len(data) % ALIGNMENT)
            self._by_address[low, high] = self._by_content[data]
        return Base.CONSTANTS, self._by_address[low, high] + address - low

    def add(self, plan: Plan, *, is_unpadded: bool) -> LinkedPlan:
        """Every plan must stay alive until the last is added, since addresses are remembered."""
        words, places = plan.template.copy(), plan.relocations
        bases = np.zeros_like(words)
        bases[places.table], bases[places.workspace] = Base.TABLE, Base.WORKSPACE
        bases[REQUEST_WORDS.spare_threads] = Base.SPARE_THREADS
        words[REQUEST_WORDS.pool_run] = self._dispatch
        kernels = [REQUEST_WORDS.pool_run, REQUEST_WORDS.run_stream]
        kernels += [call + _KERNEL for call in places.calls]
        bases[kernels], words[kernels] = self.first_kernel + words[kernels] - 1, 0
        bases[[call + _POOL for call in places.calls]] = Base.POOL
        for position, array in places.constants:
            bases[position], words[position] = self._locate(array, int(words[position]))
        own = self._inputs + self._outputs
        tables = range(own, own + TOKEN_TABLES * is_unpadded)
        slots = [*range(self._inputs), *tables, *range(self._inputs, own)]
        for number, uses in places.arrays.items():
            for position, offset in uses:
                bases[position], words[position] = Base.ARRAYS + slots[number], offset
        self.words += words.tolist()
        self.bases += bases.tolist()
        return LinkedPlan(len(self.words) - len(words), len(words))
