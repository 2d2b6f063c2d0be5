"""Values, the nodes that compute them, and graphs of those.

Making a node applies its operator's shape rule, so a graph that exists is well formed. A graph is
only its inputs and outputs: what no output needs is not part of it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from blockwright.core.dtypes import numpy_type
from blockwright.program.sizes import Expression, Shape, evaluate
from blockwright.weights.table import is_weight_dtype

MAX_NODES = 100_000
MAX_NESTING = 8
MAX_RANK = 8
MAX_ARENA_BYTES = 1 << 35

INTEGERS = "int32", "int64"
NUMBERS = *INTEGERS, "float32"
VALUE_TYPES = "bool", "uint8", "int8", "int16", *NUMBERS


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise ValueError(complaint)


@dataclass(frozen=True)
class Type:
    dtype: str
    shape: Shape

    def __post_init__(self) -> None:
        if self.dtype not in VALUE_TYPES and not is_weight_dtype(self.dtype):
            raise ValueError(f"a program cannot hold {self.dtype}")
        if len(self.shape) > MAX_RANK:
            raise ValueError(f"{self} has {len(self.shape)} dimensions; the limit is {MAX_RANK}")
        size = numpy_type(self.dtype).itemsize
        for length in self.shape:
            if isinstance(length, int):
                if length < 0:
                    raise ValueError(f"{self} has a negative size")
                size *= length or 1
        if size > MAX_ARENA_BYTES:
            raise ValueError(f"{self} is too large: the limit is {MAX_ARENA_BYTES:,} bytes")

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape, of a type whose sizes are known."""
        return self.shape  # type: ignore[return-value]

    @property
    def nbytes(self) -> int:
        return math.prod(self.dims) * numpy_type(self.dtype).itemsize

    def with_shape(self, shape: Sequence[Any]) -> Type:
        return Type(self.dtype, tuple(shape))

    def bound(self, sizes: Mapping[str, int]) -> Type:
        return self.with_shape([evaluate(size, sizes) for size in self.shape])


@dataclass(frozen=True, eq=False)
class Value:
    """An input, a constant `array`, or result number `index` of `node`."""

    type: Type
    node: Node | None = None
    index: int = 0
    array: np.ndarray | None = None

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def op(self) -> Operator | None:
        return None if self.node is None else self.node.op

    @property
    def operands(self) -> tuple[Any, ...]:
        return () if self.node is None else self.node.inputs


def constant(array: Any, dtype: str | None = None) -> Value:
    array = np.asarray(array, dtype and numpy_type(dtype))
    return Value(Type(array.dtype.name, array.shape), array=array)


@dataclass(frozen=True)
class Operator:
    """A subclass's fields are its attributes. It gives three rules, which see the same operands:

    `infer` takes types, refuses what the lowering could not run safely, and gives the result's
    type. It runs on symbolic shapes, and again on known ones. `reference` computes on NumPy
    arrays. `lower` takes regions of memory, and adds the kernel calls to a `Lowering`, which is
    built on this module. Each returns one result or a tuple, and an optional operand may be None.
    """

    name: ClassVar[str]

    @classmethod
    def names(cls) -> list[str]:
        """What a program's text calls it. A class with several has a `function` field for which."""
        return [cls.name] if "name" in vars(cls) else []

    def infer(self, *operands: Any, **_: Any) -> Any:
        raise NotImplementedError

    def reference(self, *operands: Any, **_: Any) -> Any:
        raise NotImplementedError

    def lower(self, lowering: Any, result: Any, *operands: Any, **_: Any) -> Any:
        raise NotImplementedError

    @property
    def attributes(self) -> dict[str, Any]:
        return {own.name: getattr(self, own.name) for own in fields(self)}

    @property
    def bodies(self) -> dict[str, Graph]:
        return {name: own for name, own in self.attributes.items() if isinstance(own, Graph)}

    def bound(self, sizes: Mapping[str, int]) -> Operator:
        def known(attribute: Any) -> Any:
            if isinstance(attribute, tuple):
                return tuple(map(known, attribute))
            if isinstance(attribute, Graph):
                return attribute.bound(sizes)
            return evaluate(attribute, sizes) if isinstance(attribute, Expression) else attribute

        return replace(self, **{name: known(own) for name, own in self.attributes.items()})


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


class Node:
    """`layer` is the name of the model's layer that it came from."""

    def __init__(self, op: Operator, inputs: Sequence[Value | None], layer: str = "") -> None:
        self.op, self.inputs, self.layer = op, tuple(inputs), layer
        try:
            self.result = op.infer(*(None if own is None else own.type for own in inputs))
        except ValueError as error:
            given = ", ".join("_" if own is None else str(own.type) for own in inputs)
            where = f" in layer {layer!r}" if layer else ""
            raise ValueError(f"{op.name}({given}){where}: {error}") from None
        self.outputs = tuple(Value(own, self, i) for i, own in enumerate(as_tuple(self.result)))


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        """Each comes after those it needs, and as late as it can, so that few values are live."""
        order: list[Node] = []
        seen: set[Node] = set()
        waiting = [(own.node, False) for own in reversed(self.outputs) if own.node]
        while waiting:
            node, is_ready = waiting.pop()
            if is_ready:
                order.append(node)
            elif node not in seen:
                seen.add(node)
                waiting.append((node, True))
                waiting += [(own.node, False) for own in reversed(node.inputs) if own and own.node]
        return order

    @cached_property
    def users(self) -> dict[Value, list[Node | None]]:
        """One entry for each use. None stands for being an output."""
        users: dict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in filter(None, node.inputs):
                users[value].append(node)
        for value in self.outputs:
            users[value].append(None)
        return users

    def all_nodes(self) -> list[Node]:
        """Those of bodies too."""
        nested = (body.all_nodes() for node in self.nodes for body in node.op.bodies.values())
        return self.nodes + [node for nodes in nested for node in nodes]

    def evaluate(
        self,
        inputs: Sequence[Any],
        of_node: Callable[[Node, list[Any]], Any],
        of_constant: Callable[[Value], Any] = lambda value: value,
    ) -> tuple[Any, ...]:
        """What the outputs become, if `of_node(node, operands)` stands for each node."""
        found: dict[Value | None, Any] = {None: None, **dict(zip(self.inputs, inputs, strict=True))}
        uses = {value: len(users) for value, users in self.users.items()}

        def find(value: Value | None) -> Any:
            if value is None:
                return None
            if value not in found:
                found[value] = of_constant(value)
            uses[value] -= 1
            return found[value] if uses[value] else found.pop(value)

        for node in self.nodes:
            results = as_tuple(of_node(node, list(map(find, node.inputs))))
            found.update(zip(node.outputs, results, strict=True))
        return tuple(map(find, self.outputs))

    def bound(self, sizes: Mapping[str, int]) -> Graph:
        """The graph for these sizes, with every shape rule applied again."""
        inputs = tuple(Value(own.type.bound(sizes)) for own in self.inputs)

        def again(node: Node, operands: list[Any]) -> tuple[Value, ...]:
            return Node(node.op.bound(sizes), operands, node.layer).outputs

        return Graph(inputs, self.evaluate(inputs, again))
