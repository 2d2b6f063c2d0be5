"""How a team of threads shares out the tasks of one call, whichever pool it comes from.

A call is a record of 64-bit integers: a `Header`, then the kernel's own arguments. The kernel is
`void kernel(arguments, task, member)`, where `member` numbers the thread within its team.
Tasks are independent, so the result does not depend on which thread takes which.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import i8, i64
from blockwright.jit.values import Index, Value

Field = TypeVar("Field")
Record = TypeVar("Record")


class Pool(Protocol):
    @property
    def run(self) -> Callable[[bytes], object]:
        """Runs a packed call to its end, without the GIL."""

    def reserve(self, threads: int) -> int:
        """Get ready for calls on `threads` threads, and return the `pool` of their headers."""


class Header(NamedTuple, Generic[Field]):
    kernel: Field
    tasks: Field
    threads: Field
    pool: Field
    """The address of the pool's own state."""


def read_record(kind: Callable[..., Record], at: Pointer) -> Record:
    """Load a named tuple of 64-bit integers."""
    return kind(*(at[i] for i in range(len(kind._fields))))  # type: ignore[attr-defined]


class Team:
    """What the threads of one call share. It lives on the calling thread's stack."""

    def __init__(self, state: Pointer) -> None:
        self.state = state
        self.call = Pointer(state[0], i64)
        self.header: Header[Value] = read_record(Header, self.call)
        self.size, self.claimed, self.unfinished = state + 1, state + 2, state + 3

    @classmethod
    def gather(cls, k: Builder, call: Value) -> "Team":
        state = k.array(i64, 4)
        state[0], state[2] = call, 0
        return cls(state)

    def run(self, task: Value, member: Index) -> None:
        k, arguments = self.state.k, self.call + len(Header._fields)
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
