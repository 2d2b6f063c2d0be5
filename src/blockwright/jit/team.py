"""How a team of threads shares out the tasks of one call, whichever pool it comes from.

A call is a `CallHeader` followed by the kernel's arguments (see `call.py`). A *member* is a thread,
numbered within its team. Tasks are independent, so the result does not depend on which member
takes which.
"""

from collections.abc import Callable
from typing import Protocol

from blockwright.jit.builder import Builder
from blockwright.jit.call import CallHeader, read_record
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import i8, i64
from blockwright.jit.values import Index, Value


class Pool(Protocol):
    @property
    def run(self) -> Callable[[bytes], object]:
        """Runs a packed call to its end, without the GIL."""

    def reserve(self, threads: int) -> int:
        """Get ready for calls on `threads` threads, and return the `pool` of their headers."""


class Team:
    """What the threads of one call share. It lives on the calling thread's stack."""

    def __init__(self, state: Pointer) -> None:
        self.state = state
        self.call = Pointer(state[0], i64)
        self.header: CallHeader[Value] = read_record(CallHeader, self.call)
        self.size, self.claimed, self.unfinished = state + 1, state + 2, state + 3

    @classmethod
    def create(cls, k: Builder, call: Value) -> "Team":
        state = k.array(i64, 4)
        state[0], state[2] = call, 0
        return cls(state)

    def run(self, task: Value, member: Index) -> None:
        k, arguments = self.state.k, self.call + len(CallHeader._fields)
        k.call_void(Pointer(self.header.kernel, i8), arguments.address, task, k.index(member))

    def work(self, member: Index, size: Index) -> None:
        """Take the task of one's own number, whose data may still be cached, then any left."""
        k, tasks = self.state.k, self.header.tasks
        task = k.variable(member)
        more = k.variable(task < tasks)
        with k.repeat(more):
            self.run(task, member)
            task.set(tasks)
            with k.when(tasks > size):
                task.set(k.atomic("add", self.claimed, 1) + size)
            more.set(task < tasks)
