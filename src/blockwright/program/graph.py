"""Values, the nodes that compute them, and graphs of those.

Making a node applies its operator's shape rule, so a graph that exists is well formed. A graph is
only its inputs and outputs: what no output needs is not part of it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

import numpy as np

from blockwright.core.caching import cached_property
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


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


@dataclass(frozen=True)
class Type:
    """The type of an input, an output or any other value. It prints as `float32[batch, 64]`.

    Attributes:
        dtype: The name of its elements' type, such as "float32" or "int64".
        shape: A size for each axis. A fixed one is an int, and one that may vary is an expression
            in the program's named sizes, which prints as `batch` or `2 * rows`.
    """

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

    def bind_sizes(self, sizes: Mapping[str, int]) -> Type:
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
    reads_windows: ClassVar[bool] = False
    """Whether `lower` takes `Windows` for its first operand, as well as a region."""
    reads_padded: ClassVar[bool] = False
    """Likewise for `Padded` images that are framed in zeros."""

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
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def bodies(self) -> dict[str, Graph]:
        return {name: body for name, body in self.attributes.items() if isinstance(body, Graph)}

    def bind_sizes(self, sizes: Mapping[str, int]) -> Operator:
        def bind(attribute: Any) -> Any:
            if isinstance(attribute, tuple):
                return tuple(map(bind, attribute))
            if isinstance(attribute, Graph):
                return attribute.bind_sizes(sizes)
            return evaluate(attribute, sizes) if isinstance(attribute, Expression) else attribute

        return replace(self, **{name: bind(value) for name, value in self.attributes.items()})


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


class Node:
    """`layer` is the name of the model's layer that it came from."""

    def __init__(self, op: Operator, inputs: Sequence[Value | None], layer: str = "") -> None:
        self.op, self.inputs, self.layer = op, tuple(inputs), layer
        try:
            self.result = op.infer(*(value and value.type for value in inputs))
        except ValueError as error:
            given = ", ".join(str(value.type) if value else "_" for value in inputs)
            where = f" in layer {layer!r}" if layer else ""
            raise ValueError(f"{op.name}({given}){where}: {error}") from None
        results = enumerate(as_tuple(self.result))
        self.outputs = tuple(Value(value_type, self, index) for index, value_type in results)


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        """Each comes after those it needs, and as late as it can, so that few values are live."""
        order: list[Node] = []
        seen: set[Node] = set()
        stack = [(value.node, False) for value in reversed(self.outputs) if value.node]
        while stack:
            node, is_ready = stack.pop()
            if is_ready:
                order.append(node)
            elif node not in seen:
                seen.add(node)
                stack.append((node, True))
                stack += [(arg.node, False) for arg in node.inputs[::-1] if arg and arg.node]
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
        """The nodes, with those in the bodies of its operators."""
        nested = (body.all_nodes() for node in self.nodes for body in node.op.bodies.values())
        return self.nodes + [node for nodes in nested for node in nodes]

    def evaluate(
        self,
        inputs: Sequence[Any],
        on_node: Callable[[Node, list[Any]], Any],
        on_constant: Callable[[Value], Any] = lambda value: value,
    ) -> tuple[Any, ...]:
        """The outputs, where `on_node(node, operands)` gives each node's results.

        A result is dropped after its last use.
        """
        live = dict(zip(self.inputs, inputs, strict=True))
        uses_left = {value: len(users) for value, users in self.users.items()}

        def consume(value: Value | None) -> Any:
            if value is None:
                return None
            if value not in live:
                live[value] = on_constant(value)
            uses_left[value] -= 1
            return live[value] if uses_left[value] else live.pop(value)

        for node in self.nodes:
            results = as_tuple(on_node(node, list(map(consume, node.inputs))))
            live.update(zip(node.outputs, results, strict=True))
        return tuple(map(consume, self.outputs))

    def bind_sizes(self, sizes: Mapping[str, int]) -> Graph:
        """The graph for these sizes, with every shape rule applied again."""
        inputs = tuple(Value(value.type.bind_sizes(sizes)) for value in self.inputs)

        def bind_node(node: Node, operands: list[Any]) -> tuple[Value, ...]:
            return Node(node.op.bind_sizes(sizes), operands, node.layer).outputs

        return Graph(inputs, self.evaluate(inputs, bind_node))
