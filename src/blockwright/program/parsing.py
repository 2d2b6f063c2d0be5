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
from blockwright.formats.generation_settings import GenerationSettings
from blockwright.formats.preprocessing import Preprocessing
from blockwright.layout import Layout, Mask
from blockwright.program.definition import Condition, Definition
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
from blockwright.program.known_tasks import known_tasks
from blockwright.program.notes import SCORE_ACTIVATIONS, Notes
from blockwright.program.operators import BY_NAME
from blockwright.program.sizes import Shape, Size
from blockwright.program.tokens import TokenReader

_MAX_TEXT = 32 << 20
_MAX_LINE = 4 << 20
_MAX_SIZES = 64
_LISTS = "inputs", "outputs", "state"

Scope = dict[str, Value]


def _is_list_of(cls: type, data: Any) -> bool:
    return isinstance(data, list) and all(type(element) is cls for element in data)


_NOTE_CHECKS: dict[str, Callable[[Any], bool]] = {
    "model": lambda data: isinstance(data, str),
    "task": lambda data: isinstance(data, str) and data in known_tasks(),
    "labels": lambda data: _is_list_of(str, data),
    "batches": lambda data: isinstance(data, bool),
    "padding": lambda data: isinstance(data, dict) and _is_list_of(int, list(data.values())),
    "commit": lambda data: isinstance(data, str),
    "prompts": lambda data: isinstance(data, dict) and _is_list_of(str, list(data.values())),
    "prompt_name": lambda data: isinstance(data, str),
    "splits_special_tokens": lambda data: isinstance(data, bool),
    "similarity": lambda data: isinstance(data, str),
    "score_activation": lambda data: data in list(SCORE_ACTIVATIONS),
    "pools_prompt": lambda data: isinstance(data, bool),
    "end_token": lambda data: isinstance(data, str),
    "preprocessing": lambda data: isinstance(data, dict),
    "generation": lambda data: isinstance(data, dict),
    "defers_below": lambda data: isinstance(data, float) and 0 < data <= 1,
    "defers_shorter_than": lambda data: type(data) is int and data > 0,
}
_NOTE_CLASSES: dict[str, Any] = {"preprocessing": Preprocessing, "generation": GenerationSettings}


@functools.cache
def _operand_rules(cls: Any) -> tuple[list[bool], int, bool]:
    """Whether each operand is optional, how many must be written, and whether more may follow.

    One with a default may be left off the end, as in files that are older than it.
    """
    parameters = list(inspect.signature(cls.infer).parameters.values())[1:]
    fixed = [p.annotation is not Type for p in parameters if p.kind is not p.VAR_POSITIONAL]
    least = len(fixed) - sum(p.default is not p.empty for p in parameters)
    return fixed, least, len(fixed) < len(parameters)


@functools.cache
def _attribute_types(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in fields(cls) if field.name != "function"}


class _Parser:
    def __init__(self, text: str, tensors: Mapping[str, np.ndarray]) -> None:
        self._lines, self._tensors = enumerate(text.split("\n"), 1), tensors
        self._constants: dict[str, Value] = {}
        self._layouts: dict[object, Layout | Mask] = {}
        self._ranges: dict[str, tuple[int, int]] = {}
        self._node_count = self.line_number = 0

    def _next_line(self) -> TokenReader:
        for self.line_number, text in self._lines:  # noqa: B020
            require(len(text) <= _MAX_LINE, f"a line may have {_MAX_LINE:,} characters")
            if (line := TokenReader(text, self._ranges)).peek():
                return line
        return TokenReader("", ())

    def program(self) -> Definition:
        make_main, entries = self._read_definition(), {}
        while (line := self._next_line()).skip("entry"):
            name, self._ranges = line.string(), {}
            line.end()
            require(name not in entries, f"two entries are called {name[:40]!r}")
            make_entry = self._read_definition()
            entries[name] = make_entry()
        line.end()
        require(not (main := make_main(entries=entries)).state, "only an entry can have state")
        return main

    def _read_definition(self) -> Callable[..., Definition]:
        """What makes and verifies it. The main one needs its entries for that, which come later."""
        header: dict[str, Any] = {}
        notes: dict[str, Any] = {}
        conditions = []
        while (line := self._next_line()).peek() != "main":
            token = line.take()
            if token == "size":
                name = line.name()
                line.expect("from")
                low = line.integer()
                line.expect("to")
                self._ranges[name] = low, line.integer()
                require(len(self._ranges) <= _MAX_SIZES, f"the limit is {_MAX_SIZES} sizes")
            elif token == "require":
                size = line.size()
                for expected in (">=", "0", "for"):
                    line.expect(expected)
                conditions.append(Condition(size, line.string()))
            elif token == "note":
                key, data = line.name(), line.json()
                is_valid = key in _NOTE_CHECKS and _NOTE_CHECKS[key](data)
                require(is_valid, f"the note {key[:40]!r} makes no sense")
                data = _NOTE_CLASSES[key].from_note(data) if key in _NOTE_CLASSES else data
                notes[key] = tuple(data) if isinstance(data, list) else data
            elif token == "tokenizer":
                tensor = header[token] = self._tensor(line)
                require(tensor.dtype == np.uint8 and tensor.ndim == 1, "it must be bytes")
            else:
                require(token in _LISTS, f"a line cannot begin with {token[:40]!r}")
                header[token] = tuple(line.read_bracketed("[]", line.string))
            line.end()
        graph = self._graph("main", line, 0)
        names = header.get("inputs", ()), header.get("outputs", ())
        counts = len(graph.inputs), len(graph.outputs)
        require(tuple(map(len, names)) == counts, "each input and output needs one name")
        ranges, tokenizer = self._ranges, header.get("tokenizer")
        known = ranges, tuple(conditions), Notes(**notes), tokenizer
        state = header.get("state", ())
        return functools.partial(Definition, graph, names[0], names[1], *known, state=state)

    def _tensor(self, line: TokenReader) -> np.ndarray:
        token = line.take()
        require(token[0] == "@" and token[1:] in self._tensors, f"there is no tensor {token[:40]}")
        return self._tensors[token[1:]]

    def _value(self, line: TokenReader, scope: Scope) -> Value:
        token = line.peek()
        if token[:1] == "@":
            array = self._tensor(line)
            return self._constants.get(token) or self._constants.setdefault(token, constant(array))
        if token in VALUE_TYPES:
            line.take()
            numbers = line.read_bracketed("()", line.real if token == "float32" else line.integer)
            require(len(numbers) == 1, f"{token} takes one number")
            with np.errstate(over="ignore"):
                number = np.array(numbers[0]).astype(numpy_type(token))
            require(token == "float32" or number == numbers[0], f"{numbers[0]} is no {token}")
            return constant(number)
        require(token in scope, f"{token[:40]!r} is not defined here")
        return scope[line.take()]

    def _define(self, name: str, value: Value, scope: Scope) -> Value:
        require(name[0] == "%" and name not in scope, f"{name[:40]!r} cannot name a new value")
        scope[name] = value
        return value

    def _graph(self, name: str, line: TokenReader, depth: int) -> Graph:
        require(depth <= MAX_NESTING, f"bodies are nested more than {MAX_NESTING} deep")
        scope: Scope = {}

        def read_input() -> Value:
            input_name = line.take()
            line.expect(":")
            return self._define(input_name, Value(line.type()), scope)

        line.expect(name)
        inputs = line.read_bracketed("()", read_input)
        line.end()
        while not (line := self._next_line()).skip("return"):
            self._node(line, scope, depth)
        outputs = line.read_separated(lambda: self._value(line, scope))
        line.end()
        return Graph(tuple(inputs), tuple(outputs))

    def _node(self, line: TokenReader, scope: Scope, depth: int) -> None:
        self._node_count += 1
        require(self._node_count <= MAX_NODES, f"the limit is {MAX_NODES:,} nodes")
        names = line.read_separated(line.take)
        line.expect("=")
        require(line.peek() in BY_NAME, f"there is no operator {line.peek()[:40]!r}")
        cls: Any = BY_NAME[op_name := line.take()]
        hints = _attribute_types(cls)
        # The one field without a hint, if there is one, says which function it is.
        attributes: dict[str, Any] = {f.name: op_name for f in fields(cls) if f.name not in hints}
        operands: list[Value | None] = []

        def read_argument() -> None:
            if line.peek(1) != "=":
                operands.append(None if line.skip("_") else self._value(line, scope))
                return
            key, _ = line.name(), line.take()
            require(hints.get(key, Graph) is not Graph, f"it has no attribute {key[:40]!r}")
            attributes[key] = self._attribute(line, hints[key])

        line.read_bracketed("()", read_argument)
        layer = line.string() if line.skip("in") else ""
        line.end()
        for key, hint in hints.items():
            if hint is Graph:
                attributes[key] = self._graph(key, self._next_line(), depth + 1)
        for field in fields(cls):
            is_given = field.name in attributes or field.default is not MISSING
            require(is_given, f"it needs the attribute {field.name}")
        optional, least, takes_more = _operand_rules(cls)
        optional = optional[: max(len(operands), least)]
        optional = optional + [False] * (len(operands) - len(optional)) * takes_more
        require(len(operands) == len(optional), f"it takes {len(optional)} operands")
        for operand, is_optional in zip(operands, optional, strict=True):
            require(operand or is_optional, "an operand is missing")
        results = Node(cls(**attributes), operands, layer).outputs
        require(len(results) == len(names), f"it has {len(results)} results")
        for name, result in zip(names, results, strict=True):
            self._define(name, result, scope)

    def _attribute(self, line: TokenReader, hint: Any) -> Any:
        readers: dict[Any, Callable[[], Any]] = {
            int: line.integer,
            int | None: line.integer,
            float: line.real,
            float | None: line.real,
            bool: line.boolean,
            str | None: line.string,
            Size: line.size,
            Shape: lambda: tuple(line.read_bracketed("[]", line.size)),
            tuple[int, ...]: lambda: tuple(line.read_bracketed("[]", line.integer)),
            Layout | None: lambda: self._layout(line),
            Mask | None: lambda: self._mask(line),
        }
        return readers[hint]()

    def _layout(self, line: TokenReader) -> Layout | Mask:
        def read_part() -> Any:
            is_pair = line.peek() == "["
            return tuple(line.read_bracketed("[]", line.integer)) if is_pair else self._tensor(line)

        line.expect("blocks")
        parts = line.read_bracketed("()", read_part)
        is_valid = [isinstance(part, tuple) for part in parts] == [True, True, False, False]
        require(is_valid, "blocks takes a shape, a block and two tensors")
        key = *parts[:2], *map(id, parts[2:])
        if key not in self._layouts:
            self._layouts[key] = Layout.from_compressed(*parts[2:], *parts[:2])
        return self._layouts[key]

    def _mask(self, line: TokenReader) -> Layout | Mask:
        line.expect("mask")
        tables = line.read_bracketed("()", lambda: self._tensor(line))
        require([table.dtype for table in tables] == [np.int32], "mask takes one tensor of int32")
        if id(tables[0]) not in self._layouts:
            self._layouts[id(tables[0])] = Mask._from_table(tables[0].tobytes())
        return self._layouts[id(tables[0])]


def assemble(text: str, tensors: Mapping[str, np.ndarray]) -> Definition:
    if len(text) > _MAX_TEXT or text.count("\n") > 4 * MAX_NODES:
        raise FormatError(
            f"the program is too long: the limits are {_MAX_TEXT:,} characters "
            f"and {MAX_NODES:,} nodes"
        )
    if text.count(" = ") > MAX_NODES:
        raise FormatError(f"the program has too many nodes: the limit is {MAX_NODES:,}")
    parser = _Parser(text, tensors)
    try:
        return parser.program()
    except (ValueError, TypeError) as error:  # a layout's own checks raise either
        raise FormatError(f"line {parser.line_number} of the program: {error}") from None
