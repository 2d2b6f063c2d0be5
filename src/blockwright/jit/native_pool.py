"""A pool of native threads that spin briefly after a call, and then sleep.

Threads and locks are CPython's portable C ones, which need no GIL and run no Python.
"""

import ctypes
import os
import threading
from dataclasses import dataclass

from blockwright.jit import kernel, target
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import i8, i32, i64
from blockwright.jit.team import Team
from blockwright.jit.values import Index, Value

MAX_THREADS = 1024
# Around 1 ms. In a virtual machine, a core that has gone to sleep can take longer to wake.
_SPINS = 40_000

# The pool's state is rows of 128 bytes, so that no two share a cache line: one for the pool, then
# a mailbox for each member. Mailbox 0 belongs to the caller.
_ROW = 16
_ACQUIRE, _RELEASE, _WORKERS, _BUSY = range(4)
_SIGNAL, _LOCK, _TEAM, _NUMBER = range(4)
STATE_LAYOUT = {"row": _ROW, "acquire": _ACQUIRE, "release": _RELEASE, "workers": _WORKERS}
STATE_LAYOUT |= {"signal": _SIGNAL, "lock": _LOCK, "number": _NUMBER}
"""For whoever else sets up a pool."""


def _mailbox(pool: Pointer, member: Index) -> Pointer:
    return pool + (member + 1) * _ROW


def _post(k: Builder, pool: Pointer, mailbox: Pointer) -> None:
    """Raise a semaphore whose count is -1 while its owner sleeps on the lock."""
    with k.when(k.atomic("add", mailbox + _SIGNAL, 1) < 0):
        k.call_void(Pointer(pool[_RELEASE], i8), mailbox[_LOCK])


def _wait(k: Builder, pool: Pointer, mailbox: Pointer) -> None:
    spins = k.variable(0)
    spinning = k.variable(k.atomic_load(mailbox + _SIGNAL) <= 0)
    with k.repeat(spinning):
        k.pause()
        spins += 1
        spinning.set((k.atomic_load(mailbox + _SIGNAL) <= 0) & (spins < _SPINS))
    with k.when(k.atomic("sub", mailbox + _SIGNAL, 1) <= 0):
        k.call_void(Pointer(pool[_ACQUIRE], i8), mailbox[_LOCK], k.constant(1, i32))


@dataclass(frozen=True)
class PoolWorker:
    name = "pool_worker"

    def emit(self, k: Builder) -> None:
        mailbox = Pointer(k.parameter("mailbox"), i64)
        number = mailbox[_NUMBER]
        pool = mailbox + (number + 1) * -_ROW
        is_wanted = k.variable(number > 0)
        with k.repeat(is_wanted):
            _wait(k, pool, mailbox)
            invitation = k.atomic("xchg", mailbox + _TEAM, 0)
            with k.when(~invitation.equals(0)):
                team = Team(Pointer(invitation, i64))
                team.work(number, team.size[0])
                with k.when(k.atomic("sub", team.unfinished, 1).equals(1)):
                    _post(k, pool, _mailbox(pool, 0))
            # A C library ends its threads by clearing their numbers.
            is_wanted.set(k.atomic_load(mailbox + _NUMBER) > 0)


@dataclass(frozen=True)
class PoolDispatch:
    name = "pool_run"

    def emit(self, k: Builder) -> None:
        team = Team.create(k, k.parameter("call"))
        pool = Pointer(team.header.pool, i64)
        size = k.variable(team.header.threads.at_most(k.atomic_load(pool + _WORKERS) + 1))
        with k.when(size > 1):
            # While another thread has the pool, this one works alone rather than wait.
            size.set(size.where(k.atomic("xchg", pool + _BUSY, 1).equals(0), 1))
        team.size[0], team.unfinished[0] = size, size
        self._wake(k, pool, team, size)
        team.work(0, size)
        with k.when(size > 1):
            done = self._run_for_absent_members(k, pool, team, size) + 1
            with k.when(k.atomic("sub", team.unfinished, done) > done):
                _wait(k, pool, _mailbox(pool, 0))
            k.atomic("xchg", pool + _BUSY, 0)

    @staticmethod
    def _run_for_absent_members(k: Builder, pool: Pointer, team: Team, size: Value) -> Value:
        """Do the tasks of members that have not come, and count them. Their cores may be taken."""
        absent = k.variable(0)
        with k.loop(size, start=1) as member:
            invitation = k.atomic("xchg", _mailbox(pool, member) + _TEAM, 0)
            with k.when(~invitation.equals(0)):
                absent += 1
                with k.when(member < team.header.tasks):
                    team.run(member, 0)
        return absent.get()

    @staticmethod
    def _wake(k: Builder, pool: Pointer, team: Team, size: Value) -> None:
        with k.loop(size, start=1) as member:
            mailbox = _mailbox(pool, member)
            k.atomic("xchg", mailbox + _TEAM, team.state.address.cast("ptrtoint", i64))
            _post(k, pool, mailbox)


def address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


class NativePool:
    """Starts its threads as calls first need them. A process has one: use `shared_pool`."""

    def __init__(self) -> None:
        self.entry_point = kernel.load(PoolDispatch(), target.host())
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(self.entry_point)
        self._state = (ctypes.c_int64 * (_ROW * (MAX_THREADS + 1)))()
        # The threads outlive the interpreter's objects, so their state is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._state))
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._growing = threading.Lock()
        ctypes.memset(self._state, 0, ctypes.sizeof(self._state))
        self._state[_ACQUIRE] = address_of(ctypes.pythonapi.PyThread_acquire_lock)
        self._state[_RELEASE] = address_of(ctypes.pythonapi.PyThread_release_lock)
        self._open_mailbox(0)

    def _open_mailbox(self, member: int) -> int:
        allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
        lock = allocate()
        if not lock:
            raise MemoryError("cannot allocate a lock for the thread pool")
        ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)
        row = (member + 1) * _ROW
        self._state[row + _LOCK], self._state[row + _NUMBER] = lock, member
        return ctypes.addressof(self._state) + 8 * row

    def reserve(self, threads: int) -> int:
        """Start threads until there are enough, or the system refuses. Return the pool's state."""
        if threads > self._state[_WORKERS] + 1:
            worker = kernel.load(PoolWorker(), target.host())
            start = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)(
                ("PyThread_start_new_thread", ctypes.pythonapi)
            )
            with self._growing:
                for member in range(self._state[_WORKERS] + 1, min(threads, MAX_THREADS)):
                    if start(worker, self._open_mailbox(member)) == -1:
                        break
                    self._state[_WORKERS] = member
        return ctypes.addressof(self._state)


_shared: list[NativePool] = []


def shared_pool() -> NativePool:
    if not _shared:
        _shared.append(NativePool())
    return _shared[0]
