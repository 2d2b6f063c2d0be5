"""The one description of a kernel's arguments, for eager launches, programs and C headers alike.

A kernel is `void kernel(arguments, task, member)`, where `arguments` points to 64-bit words. Their
layout is declared as *records*: named tuples whose fields are integers (`Field`), doubles
(`Double[Field]`) or addresses (`Ptr[Field]`). The kernel loads a record with `read_record`, and
its launcher fills in the same record with `Argument`s. Each of those is one of three things:

- a constant: an int, a float, None for a null address, or a NumPy array for its address;
- an `Address` that is known only when the call runs;
- a `RuntimeScalar`, a number that is supplied each time the call runs.

An eager launch turns its `Call` into one `struct.pack` with `make_packer`. A program binds the
addresses to its buffers with `Call.bind`, and each request supplies the scalars that are left.
"""

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Generic, NamedTuple, TypeVar, get_args

import numpy as np

from blockwright.core.arguments import as_int
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, address, f32, f64, i64
from blockwright.jit.values import Value

Field = TypeVar("Field")
"""What a record holds: a `Value` in a kernel, and an `Argument` in a launcher."""
Double = Annotated[Field, f64]
Ptr = Annotated[Field, address]
Record = TypeVar("Record")


class Address:
    """Memory whose place is known only when the call runs, such as a program's `Region`."""


@dataclass(frozen=True)
class NamedAddress(Address):
    name: str


@dataclass(frozen=True)
class RuntimeScalar:
    name: str
    type: Scalar = i64
    """`i64` or `f64`."""
    bounds: tuple[int, int] | None = None
    """The least and greatest integer that the kernel is safe with. A program requires them."""

    def encode(self, supplied: Mapping[str, Any]) -> int:
        """The word for this scalar's value among those of a request, once it has been checked."""
        if self.name not in supplied:
            raise TypeError(f"the request must supply the scalar {self.name!r}")
        if self.type is f64:
            return encode_constant(float(supplied[self.name]))
        assert self.bounds is not None
        return as_int(supplied[self.name], self.name, *self.bounds)


Argument = int | float | np.ndarray | Address | RuntimeScalar | None

SCRATCH = NamedAddress("scratch")
"""`Call.scratch_bytes` of working memory, which whoever runs the call provides."""


class CallHeader(NamedTuple, Generic[Field]):
    """What a thread pool reads. The kernel's arguments follow it."""

    kernel: Ptr[Field]
    tasks: Field
    threads: Field
    pool: Ptr[Field]
    """The pool's state."""


@dataclass(frozen=True, eq=False)
class Call:
    """A loaded kernel with all its arguments. It keeps the arrays among them alive."""

    header: CallHeader[int]
    arguments: Sequence[Argument]
    scratch_bytes: int = 0

    def bind(self, **values: Argument) -> "Call":
        """The same call, with these values in place of the arguments that have their names."""
        arguments = list(self.arguments)
        positions = {
            argument.name: position
            for position, argument in enumerate(arguments)
            if isinstance(argument, NamedAddress | RuntimeScalar)
        }
        for name, value in values.items():
            if name not in positions:
                raise TypeError(f"the call has no argument {name!r}; it has {', '.join(positions)}")
            arguments[positions[name]] = _convert(value, _type_of(arguments[positions[name]]), name)
        return replace(self, arguments=arguments)

    def packer(self) -> Callable[..., bytes]:
        return make_packer([*self.header, *self.arguments])


def _type_of(argument: Argument) -> Scalar:
    if isinstance(argument, RuntimeScalar):
        return argument.type
    if argument is None or isinstance(argument, (Address, np.ndarray)):
        return address
    return f64 if isinstance(argument, float) else i64


def _convert(value: Argument, wanted: Scalar, name: str) -> Argument:
    """A Python int can stand for any type."""
    if isinstance(value, int):
        return float(value) if wanted is f64 else value
    if _type_of(value) is not wanted:
        raise TypeError(f"the argument {name!r} must be {wanted}, got {_type_of(value)}")
    return value


@functools.cache
def runtime_arguments(record: Any, suffix: str = "") -> tuple[NamedAddress | RuntimeScalar, ...]:
    """An argument to be supplied for each field of a record, with the field's name and type."""
    types = {name: (*get_args(hint), i64, i64)[1] for name, hint in record.__annotations__.items()}
    return tuple(
        NamedAddress(name + suffix) if scalar is address else RuntimeScalar(name + suffix, scalar)
        for name, scalar in types.items()
    )


def encode_constant(constant: Any) -> int:
    """The word that a kernel reads."""
    if isinstance(constant, float):
        return int(struct.unpack("q", struct.pack("d", constant))[0])
    return constant.ctypes.data if isinstance(constant, np.ndarray) else constant or 0


def make_packer(arguments: Sequence[Argument]) -> Callable[..., bytes]:
    """One `struct.pack` from the run-time arguments, in order, to the bytes that a pool runs.

    The constants must come first. Whoever keeps the packer keeps any arrays among them alive.
    """
    constants, codes = [], ""
    for argument in arguments:
        if isinstance(argument, NamedAddress):
            codes += "Q"
        elif isinstance(argument, RuntimeScalar):
            codes += "d" if argument.type is f64 else "q"
        elif codes or isinstance(argument, Address):
            raise TypeError(f"an eager call takes constants and then named arguments: {argument}")
        else:
            constants.append(encode_constant(argument))
    prefix = struct.pack(f"{len(constants)}q", *constants)
    return functools.partial(struct.Struct(f"{len(prefix)}s{codes}").pack, prefix)


def make_call_packer(*arguments: NamedAddress | RuntimeScalar) -> Callable[..., bytes]:
    """For a kernel whose launches share nothing: it takes the header, and then `arguments`."""
    return make_packer([*runtime_arguments(CallHeader), *arguments])


def add_task_parameters(k: Builder) -> tuple[Pointer, Value, Value]:
    """Declare a kernel's parameters: its arguments, its task's number and its thread's."""
    return Pointer(k.parameter("arguments"), i64), k.parameter("task"), k.parameter("member")


def read_record(record: Callable[..., Record], at: Pointer, index: Value | None = None) -> Record:
    """Load a record as 64-bit integers: the one at `at`, or number `index` of a table there."""
    size = len(record._fields)  # type: ignore[attr-defined]
    start = at if index is None else at + index * size
    return record(*(start[i] for i in range(size)))


def decode_double(word: Value, to: Scalar) -> Value:
    """A `Double` field, in fp32 or fp64."""
    number = word.cast("bitcast", f64)
    return number.cast("fptrunc", f32) if to is f32 else number
