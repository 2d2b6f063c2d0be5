"""A program as text, and the tensors that the text names. `parsing` reads it back."""

import json
import zlib
from dataclasses import MISSING, asdict, fields
from itertools import count
from typing import Any

import numpy as np

from blockwright.layout import Layout, Mask
from blockwright.program.definition import Definition
from blockwright.program.graph import VALUE_TYPES, Graph, Node, Value
from blockwright.program.notes import Notes


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.tensors: dict[str, np.ndarray] = {}
        self._by_content: dict[object, list[str]] = {}
        self._names: dict[Value, str] = {}
        self._numbers = count()

    def tensor(self, array: np.ndarray) -> str:
        """Equal tensors are stored once."""
        array = np.require(array, requirements="C")
        content = array.reshape(-1).view(np.uint8)
        fingerprint = array.dtype, array.shape, zlib.crc32(content.data)
        candidates = self._by_content.setdefault(fingerprint, [])
        for name in candidates:
            if np.array_equal(self.tensors[name].reshape(-1).view(np.uint8), content):
                return f"@{name}"
        candidates.append(f"t{len(self.tensors)}")
        self.tensors[candidates[-1]] = array
        return f"@{candidates[-1]}"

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

    def _attribute(self, value: Any) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(self._attribute, value))}]"
        if isinstance(value, Layout):
            cols = value.block_cols.astype(np.uint16 if value.grid[1] <= 1 << 16 else np.int32)
            sizes = ", ".join(map(self._attribute, (value.shape, value.block)))
            return f"blocks({sizes}, {self.tensor(value.row_starts)}, {self.tensor(cols)})"
        if isinstance(value, Mask):
            return f"mask({self.tensor(np.frombuffer(value._table, np.int32))})"
        return json.dumps(value) if isinstance(value, str | bool) else repr(value)

    def _node(self, node: Node, indent: str) -> None:
        op, bodies = node.op, node.op.bodies
        attributes = [
            f"{field.name}={self._attribute(op.attributes[field.name])}"
            for field in fields(op)
            if field.name not in (*bodies, "function")
            and (field.default is MISSING or op.attributes[field.name] != field.default)
        ]
        arguments = ", ".join([*map(self._value, node.inputs), *attributes])
        line = f"{', '.join(map(self._value, node.outputs))} = {op.name}({arguments})"
        line += f" in {json.dumps(node.layer)}" * bool(node.layer)
        types = ", ".join(str(value.type) for value in node.outputs)
        self.lines.append(f"{indent}{line}  # {types}")
        for name, body in bodies.items():
            self.graph(name, body, indent + "  ")

    def graph(self, name: str, graph: Graph, indent: str) -> None:
        inputs = ", ".join(f"{self._value(value)}: {value.type}" for value in graph.inputs)
        self.lines.append(f"{indent}{name}({inputs})")
        for node in graph.nodes:
            self._node(node, indent + "  ")
        self.lines.append(f"{indent}  return {', '.join(map(self._value, graph.outputs))}")


def _print_definition(printer: _Printer, definition: Definition) -> None:
    lines = printer.lines
    for name, (low, high) in definition.ranges.items():
        lines.append(f"size {name} from {low} to {high}")
    for size, text in definition.conditions:
        lines.append(f"require {size} >= 0 for {json.dumps(text)}")
    defaults = asdict(Notes())
    for key, note in asdict(definition.notes).items():
        lines += [f"note {key} {json.dumps(note)}"] * (note != defaults[key])
    if definition.tokenizer is not None:
        lines.append(f"tokenizer {printer.tensor(definition.tokenizer)}")
    lines.append(f"inputs {json.dumps(definition.input_names)}")
    lines.append(f"outputs {json.dumps(definition.output_names)}")
    lines += [f"state {json.dumps(definition.state)}"] * bool(definition.state)
    printer.graph("main", definition.graph, "")


def print_program(definition: Definition) -> tuple[str, dict[str, np.ndarray]]:
    printer = _Printer()
    _print_definition(printer, definition)
    for name, entry in definition.entries.items():
        printer.lines.append(f"entry {json.dumps(name)}")
        _print_definition(printer, entry)
    return "\n".join(printer.lines) + "\n", printer.tensors
