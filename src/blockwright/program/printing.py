"""A program as text, and the tensors that the text names. `parsing` reads it back."""

import json
import zlib
from dataclasses import MISSING, asdict, fields
from itertools import count
from typing import Any

import numpy as np

from blockwright.layout import Layout, Mask
from blockwright.program.definition import Definition, Notes
from blockwright.program.graph import VALUE_TYPES, Graph, Node, Value


def _quoted(data: object) -> str:
    return json.dumps(data)


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.tensors: dict[str, np.ndarray] = {}
        self._by_content: dict[object, list[str]] = {}
        self._names: dict[Value, str] = {}
        self._numbers = count()

    def tensor(self, given: np.ndarray) -> str:
        """Equal tensors are stored once."""
        array = np.require(given, requirements="C")
        content = array.reshape(-1).view(np.uint8)
        alike = self._by_content.setdefault(
            (array.dtype, array.shape, zlib.crc32(content.data)), []
        )
        for name in alike:
            if np.array_equal(self.tensors[name].reshape(-1).view(np.uint8), content):
                return f"@{name}"
        alike.append(f"t{len(self.tensors)}")
        self.tensors[alike[-1]] = array
        return f"@{alike[-1]}"

    def _value(self, value: Value | None) -> str:
        if value is None:
            return "_"
        if value not in self._names:
            if value.array is None:
                self._names[value] = f"%{next(self._numbers)}"
            elif not value.shape and value.dtype in VALUE_TYPES:
                number = value.array[()] if value.dtype == "float32" else int(value.array)
                self._names[value] = f"{value.dtype}({number!s})"
            else:
                self._names[value] = self.tensor(value.array)
        return self._names[value]

    def _attribute(self, own: Any) -> str:
        if isinstance(own, tuple):
            return f"[{', '.join(map(self._attribute, own))}]"
        if isinstance(own, Layout):
            cols = own.block_cols.astype(np.uint16 if own.grid[1] <= 1 << 16 else np.int32)
            parts = (
                *map(self._attribute, (own.shape, own.block)),
                *map(self.tensor, (own.row_starts, cols)),
            )
            return f"blocks({', '.join(parts)})"
        if isinstance(own, Mask):
            return f"mask({self.tensor(np.frombuffer(own._table, np.int32))})"
        return _quoted(own) if isinstance(own, str | bool) else repr(own)

    def _node(self, node: Node, indent: str) -> None:
        op, bodies = node.op, node.op.bodies
        attributes = [
            f"{own.name}={self._attribute(op.attributes[own.name])}"
            for own in fields(op)
            if own.name not in (*bodies, "function")
            and (own.default is MISSING or op.attributes[own.name] != own.default)
        ]
        arguments = ", ".join([*map(self._value, node.inputs), *attributes])
        line = f"{', '.join(map(self._value, node.outputs))} = {op.name}({arguments})"
        line += f" in {_quoted(node.layer)}" * bool(node.layer)
        self.lines.append(f"{indent}{line}  # {', '.join(str(own.type) for own in node.outputs)}")
        for name, body in bodies.items():
            self.graph(name, body, indent + "  ")

    def graph(self, name: str, graph: Graph, indent: str) -> None:
        inputs = ", ".join(f"{self._value(own)}: {own.type}" for own in graph.inputs)
        self.lines.append(f"{indent}{name}({inputs})")
        for node in graph.nodes:
            self._node(node, indent + "  ")
        self.lines.append(f"{indent}  return {', '.join(map(self._value, graph.outputs))}")


def as_text(definition: Definition) -> tuple[str, dict[str, np.ndarray]]:
    printer = _Printer()
    lines = printer.lines
    lines += [
        f"size {name} from {low} to {high}" for name, (low, high) in definition.ranges.items()
    ]
    lines += [f"require {size} >= 0 for {_quoted(words)}" for size, words in definition.conditions]
    usual = asdict(Notes())
    for key, note in asdict(definition.notes).items():
        lines += [f"note {key} {_quoted(note)}"] * (note != usual[key])
    if definition.tokenizer is not None:
        lines.append(f"tokenizer {printer.tensor(definition.tokenizer)}")
    lines += [
        f"inputs {_quoted(definition.input_names)}",
        f"outputs {_quoted(definition.output_names)}",
    ]
    printer.graph("main", definition.graph, "")
    return "\n".join(lines) + "\n", printer.tensors
