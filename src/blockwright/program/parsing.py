"""Assembling a program from its text and tensors. Nothing in either is trusted."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields
from typing import Any

import numpy as np

from blockwright.core.dtypes import numpy_type
from blockwright.core.errors import FormatError
from blockwright.layout import Layout, Mask
from blockwright.program.definition import TASKS, Condition, Definition, Notes
from blockwright.program.graph import (
    MAX_NESTING,
    MAX_NODES,
    VALUE_TYPES,
    Graph,
    Node,
    Type,
    Value,
    constant,
    require,
)
from blockwright.program.operators import BY_NAME
from blockwright.program.sizes import Shape, Size
from blockwright.program.tokens import Line

LONGEST_TEXT = 32 << 20
_LONGEST_LINE = 4 << 20
_MOST_SIZES = 64

Scope = dict[str, Value]


def _is_list_of(kind: type, data: Any) -> bool:
    return isinstance(data, list) and all(type(own) is kind for own in data)


_NOTES: dict[str, Callable[[Any], bool]] = {
    "model": lambda data: isinstance(data, str),
    "task": lambda data: data in TASKS,
    "labels": lambda data: _is_list_of(str, data),
    "batches": lambda data: isinstance(data, bool),
    "padding": lambda data: isinstance(data, dict) and _is_list_of(int, list(data.values())),
}


@functools.cache
def _operand_rules(kind: Any) -> tuple[list[bool], bool]:
    """Whether each operand is optional, and whether any number may follow."""
    own = list(inspect.signature(kind.infer).parameters.values())[1:]
    fixed = [p.annotation is not Type for p in own if p.kind is not p.VAR_POSITIONAL]
    return fixed, len(fixed) < len(own)


@functools.cache
def _attribute_types(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {own.name: hints[own.name] for own in fields(kind) if own.name != "function"}


class _Parser:
    def __init__(self, text: str, tensors: Mapping[str, np.ndarray]) -> None:
        self._lines, self._tensors = enumerate(text.split("\n"), 1), tensors
        self._constants: dict[str, Value] = {}
        self._layouts: dict[object, Layout | Mask] = {}
        self._ranges: dict[str, tuple[int, int]] = {}
        self._nodes = self.number = 0

    def _next(self) -> Line:
        for self.number, text in self._lines:  # noqa: B020
            require(len(text) <= _LONGEST_LINE, f"a line may have {_LONGEST_LINE:,} characters")
            if (line := Line(text, self._ranges)).peek():
                return line
        return Line("", ())

    def definition(self) -> Definition:
        found: dict[str, Any] = {}
        notes: dict[str, Any] = {}
        conditions = []
        while (line := self._next()).peek() != "main":
            word = line.take()
            if word == "size":
                name = line.name()
                line.expect("from")
                low = line.integer()
                line.expect("to")
                self._ranges[name] = low, line.integer()
                require(len(self._ranges) <= _MOST_SIZES, f"the limit is {_MOST_SIZES} sizes")
            elif word == "require":
                size = line.size()
                for expected in (">=", "0", "for"):
                    line.expect(expected)
                conditions.append(Condition(size, line.string()))
            elif word == "note":
                key, data = line.name(), line.json()
                require(
                    key in _NOTES and _NOTES[key](data), f"the note {key[:40]!r} makes no sense"
                )
                notes[key] = tuple(data) if isinstance(data, list) else data
            elif word == "tokenizer":
                found[word] = self._tensor(line)
                require((found[word].dtype, found[word].ndim) == (np.uint8, 1), "it must be bytes")
            else:
                require(word in ("inputs", "outputs"), f"a line cannot begin with {word[:40]!r}")
                found[word] = tuple(line.between("[]", line.string))
            line.end()
        graph = self._graph("main", line, 0)
        self._next().end()
        names = found.get("inputs", ()), found.get("outputs", ())
        counts = len(graph.inputs), len(graph.outputs)
        require(tuple(map(len, names)) == counts, "each input and output needs one name")
        return Definition(
            graph, *names, self._ranges, tuple(conditions), Notes(**notes), found.get("tokenizer")
        )

    def _tensor(self, line: Line) -> np.ndarray:
        word = line.take()
        require(word[0] == "@" and word[1:] in self._tensors, f"there is no tensor {word[:40]}")
        return self._tensors[word[1:]]

    def _value(self, line: Line, scope: Scope) -> Value:
        word = line.peek()
        if word[:1] == "@":
            array = self._tensor(line)
            return self._constants.get(word) or self._constants.setdefault(word, constant(array))
        if word in VALUE_TYPES:
            line.take()
            numbers = line.between("()", line.real if word == "float32" else line.integer)
            require(len(numbers) == 1, f"{word} takes one number")
            with np.errstate(over="ignore"):
                number = np.array(numbers[0]).astype(numpy_type(word))
            require(word == "float32" or number == numbers[0], f"{numbers[0]} is no {word}")
            return constant(number)
        require(word in scope, f"{word[:40]!r} is not defined here")
        return scope[line.take()]

    def _define(self, name: str, value: Value, scope: Scope) -> Value:
        require(name[0] == "%" and name not in scope, f"{name[:40]!r} cannot name a new value")
        scope[name] = value
        return value

    def _graph(self, name: str, line: Line, depth: int) -> Graph:
        require(depth <= MAX_NESTING, f"bodies are nested more than {MAX_NESTING} deep")
        scope: Scope = {}

        def an_input() -> Value:
            own = line.take()
            line.expect(":")
            return self._define(own, Value(line.type()), scope)

        line.expect(name)
        inputs = line.between("()", an_input)
        line.end()
        while not (line := self._next()).skip("return"):
            self._node(line, scope, depth)
        outputs = line.several(lambda: self._value(line, scope))
        line.end()
        return Graph(tuple(inputs), tuple(outputs))

    def _node(self, line: Line, scope: Scope, depth: int) -> None:
        self._nodes += 1
        require(self._nodes <= MAX_NODES, f"the limit is {MAX_NODES:,} nodes")
        names = line.several(line.take)
        line.expect("=")
        require(line.peek() in BY_NAME, f"there is no operator {line.peek()[:40]!r}")
        kind: Any = BY_NAME[op_name := line.take()]
        hints = _attribute_types(kind)
        attributes: dict[str, Any] = {f.name: op_name for f in fields(kind) if f.name not in hints}
        operands: list[Value | None] = []

        def an_argument() -> None:
            if line.peek(1) != "=":
                operands.append(None if line.skip("_") else self._value(line, scope))
                return
            key, _ = line.name(), line.take()
            require(hints.get(key, Graph) is not Graph, f"it has no attribute {key[:40]!r}")
            attributes[key] = self._attribute(line, hints[key])

        line.between("()", an_argument)
        layer = line.string() if line.skip("in") else ""
        line.end()
        for key, hint in hints.items():
            if hint is Graph:
                attributes[key] = self._graph(key, self._next(), depth + 1)
        for own in fields(kind):
            is_given = own.name in attributes or own.default is not MISSING
            require(is_given, f"it needs the attribute {own.name}")
        optional, takes_more = _operand_rules(kind)
        optional = optional + [False] * (len(operands) - len(optional)) * takes_more
        require(len(operands) == len(optional), f"it takes {len(optional)} operands")
        require(
            all(own or ok for own, ok in zip(operands, optional, strict=True)),
            "an operand is missing",
        )
        results = Node(kind(**attributes), operands, layer).outputs
        require(len(results) == len(names), f"it has {len(results)} results")
        for name, result in zip(names, results, strict=True):
            self._define(name, result, scope)

    def _attribute(self, line: Line, hint: Any) -> Any:
        readers: dict[Any, Callable[[], Any]] = {
            int: line.integer,
            int | None: line.integer,
            float: line.real,
            float | None: line.real,
            bool: line.boolean,
            str | None: line.string,
            Size: line.size,
            Shape: lambda: tuple(line.between("[]", line.size)),
            tuple[int, ...]: lambda: tuple(line.between("[]", line.integer)),
            Layout | None: lambda: self._layout(line),
            Mask | None: lambda: self._mask(line),
        }
        return readers[hint]()

    def _layout(self, line: Line) -> Layout | Mask:
        def a_part() -> Any:
            return (
                tuple(line.between("[]", line.integer))
                if line.peek() == "["
                else self._tensor(line)
            )

        line.expect("blocks")
        parts = line.between("()", a_part)
        kinds = [isinstance(own, tuple) for own in parts]
        require(
            kinds == [True, True, False, False], "blocks takes a shape, a block and two tensors"
        )
        key = *parts[:2], *map(id, parts[2:])
        if key not in self._layouts:
            self._layouts[key] = Layout.from_compressed(*parts[2:], *parts[:2])
        return self._layouts[key]

    def _mask(self, line: Line) -> Layout | Mask:
        line.expect("mask")
        tables = line.between("()", lambda: self._tensor(line))
        require([own.dtype for own in tables] == [np.int32], "mask takes one tensor of int32")
        if id(tables[0]) not in self._layouts:
            self._layouts[id(tables[0])] = Mask._from_table(tables[0].tobytes())
        return self._layouts[id(tables[0])]


def assemble(text: str, tensors: Mapping[str, np.ndarray]) -> Definition:
    if len(text) > LONGEST_TEXT or text.count("\n") > 4 * MAX_NODES:
        raise FormatError(
            f"the program is too long: the limits are {LONGEST_TEXT:,} characters "
            f"and {MAX_NODES:,} nodes"
        )
    if text.count(" = ") > MAX_NODES:
        raise FormatError(f"the program has too many nodes: the limit is {MAX_NODES:,}")
    parser = _Parser(text, tensors)
    try:
        return parser.definition()
    except (ValueError, TypeError) as error:  # a layout's own checks raise either
        raise FormatError(f"line {parser.number} of the program: {error}") from None
