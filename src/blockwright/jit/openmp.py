"""Running calls on the threads of an OpenMP runtime that another library has loaded."""

import ctypes
import os
from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.jit import kernel, target
from blockwright.jit.builder import Builder
from blockwright.jit.call import Field, read_record
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import i8, i32, i64
from blockwright.jit.team import Team

_SYMBOLS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


class _OpenMPState(NamedTuple, Generic[Field]):
    parallel: Field
    thread_number: Field
    thread_count: Field
    member: Field


@dataclass(frozen=True)
class _OpenMPMember:
    name = "openmp_member"

    def emit(self, k: Builder) -> None:
        team = Team(Pointer(k.parameter("team"), i64))
        state = read_record(_OpenMPState, Pointer(team.header.pool, i64))
        # The runtime may grant fewer threads than were asked for.
        number, count = (
            k.call(Pointer(function, i8), returns=k.constant(0, i32)).cast("sext", i64)
            for function in (state.thread_number, state.thread_count)
        )
        team.work(number, count)


@dataclass(frozen=True)
class _OpenMPDispatch:
    name = "openmp_run"

    def emit(self, k: Builder) -> None:
        team = Team.create(k, k.parameter("call"))
        threads = team.header.threads
        with k.when(threads <= 1):
            team.work(0, 1)
        with k.when(threads > 1):
            state = read_record(_OpenMPState, Pointer(team.header.pool, i64))
            count, flags = threads.cast("trunc", i32), k.constant(0, i32)
            k.call_void(Pointer(state.parallel, i8), state.member, team.state.address, count, flags)


class OpenMPPool:
    def __init__(self, functions: list[int]) -> None:
        state = _OpenMPState(*functions, kernel.load(_OpenMPMember(), target.host()))  # type: ignore[call-arg]
        self._state = (ctypes.c_int64 * len(state))(*state)
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(
            kernel.load(_OpenMPDispatch(), target.host())
        )

    def reserve(self, threads: int) -> int:
        return ctypes.addressof(self._state)


def find_pool(library: str) -> OpenMPPool | None:
    """A pool on the runtime that the already loaded `library` uses, if it uses one."""
    if os.name != "posix":
        return None
    # The dynamic linker binds a library to global symbols before those of its dependencies.
    for scope in (None, library):
        try:
            handle = ctypes.CDLL(scope)
            functions = [ctypes.cast(handle[name], ctypes.c_void_p).value for name in _SYMBOLS]
        except (OSError, AttributeError):
            continue
        return OpenMPPool([function or 0 for function in functions])
    return None
