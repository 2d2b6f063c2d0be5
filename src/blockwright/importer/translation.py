"""Walking an ONNX graph, and what the rule for each of its operators is given."""

import inspect
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import AttributeProto, helper

from blockwright.core.errors import FormatError
from blockwright.importer.shape_values import ShapeValues
from blockwright.importer.tensors import FindFile, read_tensor, type_name
from blockwright.program.build.builder import GraphBuilder, UnsupportedError
from blockwright.program.build.custom import apply_custom
from blockwright.program.graph import MAX_NESTING, MAX_NODES, Type, Value, constant
from blockwright.program.operators.custom import find_registration
from blockwright.program.sizes import Size, names_in, size_named

RuleT = TypeVar("RuleT", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
"""Each takes a `Translation`, the node's inputs, and its attributes by name.

It gives a value, or a tuple of them. `NotImplemented` asks for the operator's definition instead.
"""

MISSING = object()  # a result of an operator that could not be translated
_MOST_CALL_DEPTH = 32


def translates(*names: str) -> Callable[[RuleT], RuleT]:
    """Register the rule for these operators. A name starts with its domain, if it has one."""

    def register(rule: RuleT) -> RuleT:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _domain_of(entry: Any) -> str:
    return "" if entry.domain == "ai.onnx" else str(entry.domain)


def _name_of(node: Any) -> str:
    return f"{_domain_of(node)}.{node.op_type}".lstrip(".")


def read_opsets(owner: Any) -> dict[str, int]:
    return {_domain_of(entry): entry.version for entry in owner.opset_import}


def _all_nodes(nodes: Sequence[Any]) -> Iterator[Any]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g.node)


@dataclass
class ImportState:
    """What a graph shares with the bodies in it."""

    functions: Mapping[str, Any]
    find_file: FindFile
    ranges: dict[str, tuple[int, int]]
    drops_rounding: bool
    """Whether the program's own int8 takes the place of the graph's rounding."""
    shapes: ShapeValues = field(default_factory=ShapeValues)
    problems: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The names of the nodes that have each."""
    stored_types: dict[Value, str] = field(default_factory=dict)
    real_products: dict[Value, Value] = field(default_factory=dict)
    """Each product of integers in float32, which is faster, for the casts that follow it."""
    masks_of_lengths: dict[Value, Value] = field(default_factory=dict)
    """The attention mask that each list of lengths was counted from."""
    is_quantised: bool = False
    nodes: int = 0


class _Frame:
    """The nodes of a graph or a function, with the names that they can see."""

    def __init__(
        self,
        nodes: Sequence[Any],
        outputs: Sequence[str],
        names: MutableMapping[str, Any],
        opsets: Mapping[str, int],
        attributes: Mapping[str, Any],
    ) -> None:
        self.nodes, self.outputs, self.names = nodes, outputs, names
        self.opsets, self.attributes = opsets, attributes
        self.producers = {name: node for node in nodes for name in node.output}
        self.consumers: dict[str, list[Any]] = defaultdict(list)
        """None stands for being an output."""
        for node in _all_nodes(nodes):
            for name in node.input:
                self.consumers[name].append(node)
            for name in (
                output.name for attribute in node.attribute for output in attribute.g.output
            ):
                self.consumers[name].append(None)
        for name in outputs:
            self.consumers[name].append(None)


_NO_FRAME = _Frame((), (), {}, {}, {})


class Translation(GraphBuilder):
    """A graph builder that knows which ONNX node is being translated.

    A rule's error goes into the state's `problems`, and the walk goes on, so that all are reported.
    """

    def __init__(self, state: ImportState, outer: "Translation | None" = None) -> None:
        super().__init__()
        self.state = state
        self._nesting: int = outer._nesting + 1 if outer else 0
        self.layer, self._calls = outer.layer if outer else "", list[str]()
        self.captured: dict[Value, Value] = {}
        """In a body, the input that stands for each value of the enclosing graph."""
        self._outer: Translation | None = outer
        self.node: Any = None
        self.frame = _NO_FRAME

    # For rules

    @property
    def name(self) -> str:
        return str(self.node.op_type)

    @property
    def opset(self) -> int:
        return self.frame.opsets[""]

    def consumers(self, output: int = 0, node: Any = None) -> list[Any]:
        """The nodes that read an output of this node, or of another. None is the graph's caller."""
        names = (node or self.node).output
        return self.frame.consumers[names[output]] if output < len(names) and names[output] else []

    def sizes(self, given: Any, role: str) -> list[Size]:
        """From an attribute, or from an input that follows from the shapes."""
        if not isinstance(given, Value):
            return list(given) if isinstance(given, list | tuple) else [given]
        if given.array is not None:
            return list(given.array.astype(np.int64).ravel().tolist())
        found = self.state.shapes.read(self.cast(given, "int64"))
        if found is None:
            raise UnsupportedError(f"its {role} depends on the data")
        return list(found.ravel())

    def integers(self, given: Any, role: str) -> list[int]:
        numbers = self.sizes(given, role)
        if not all(isinstance(number, int) for number in numbers):
            raise UnsupportedError(f"its {role} varies")
        return numbers  # type: ignore[return-value]

    def axes(self, given: Any, rank: int) -> list[int]:
        axes = self.integers(given, "list of axes")
        if not all(-rank <= axis < rank for axis in axes):
            raise UnsupportedError(f"it has no axes {axes}")
        return [axis % rank for axis in axes]

    def assume_at_most(self, size: Size, most: int) -> bool:
        """Narrow a named size's range so that this holds, if it is that size plus a number."""
        name, *others = names_in(size) or [""]
        offset = size - size_named(name)
        if others or not isinstance(offset, int) or most - offset < 2:
            return False
        low, high = self.state.ranges[name]
        self.state.ranges[name] = low, min(high, most - offset)
        return True

    def make_body(self) -> "Translation":
        if self._nesting >= MAX_NESTING:
            raise UnsupportedError(f"its bodies are nested more than {MAX_NESTING} deep")
        return Translation(self.state, self)

    # Walking

    def read_constant(self, tensor: Any) -> Value:
        value = constant(read_tensor(tensor, self.state.find_file))
        self.state.stored_types[value] = type_name(tensor.data_type)
        return value

    def translate_graph(
        self, graph: Any, inputs: Mapping[str, Any], opsets: Mapping[str, int] | None = None
    ) -> list[Any]:
        """Its outputs. Without `opsets` it is a body, which sees the names around it."""
        around = self.frame if self.frame is not _NO_FRAME or not self._outer else self._outer.frame
        stored = {tensor.name: tensor for tensor in graph.initializer}
        outputs = [output.name for output in graph.output]
        names = ChainMap(stored | dict(inputs), self.frame.names)
        frame = _Frame(graph.node, outputs, names, opsets or around.opsets, around.attributes)
        results = self._walk(frame)
        if any(result is MISSING for result in results):
            raise UnsupportedError("")
        return results

    def _walk(self, frame: _Frame) -> list[Any]:
        before = self.frame, self.node, self.layer
        try:
            self.frame = frame
            for node in frame.nodes:
                self.node = node
                self.layer = node.name.strip("/").replace("/", ".") or before[2]
                frame.names.update(zip(node.output, self._translate_node(node), strict=False))
            return list(map(self.look_up, frame.outputs))
        finally:
            self.frame, self.node, self.layer = before

    def look_up(self, name: str) -> Any:
        if not name:
            return None
        if name in self.frame.names:
            if isinstance(found := self.frame.names[name], onnx.TensorProto):
                found = self.frame.names[name] = self.read_constant(found)
            return found
        if self._outer is None or self._calls:
            raise FormatError(f"nothing gives {name!r} before it is used")
        found = self._outer.look_up(name)
        if not isinstance(found, Value) or found.array is not None:
            return found
        if found.dtype != "float32" and (known := self.state.shapes.read(found)) is not None:
            return self.state.shapes.build(self, known, found.dtype)
        return self.captured.setdefault(found, Value(found.type))

    def _read_attributes(self, node: Any) -> dict[str, Any]:
        """As they are stored. In a function, some refer to its caller's."""
        given = self.frame.attributes
        found = {
            a.name: given.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute
        }
        return {name: attribute for name, attribute in found.items() if attribute is not None}

    def _translate_node(self, node: Any) -> Sequence[Any]:
        self.state.nodes += 1
        if self.state.nodes > 4 * MAX_NODES:
            raise FormatError(f"it has more than {4 * MAX_NODES:,} nodes")
        results: Any = ()
        try:
            inputs = list(map(self.look_up, node.input))
            if any(value is MISSING for value in inputs):
                self._note_unknown_operators(node)
                return [MISSING] * len(node.output)
            results = self._apply_rule(node, inputs, self._read_attributes(node))
            results = [
                self.state.shapes.simplify(self, y) if isinstance(y, Value) else y
                for y in (results if isinstance(results, tuple) else (results,))
            ]
            if any(self.consumers(number) for number in range(len(results), len(node.output))):
                raise UnsupportedError(f"its output {len(results) + 1} or a later one is used")
        except FormatError:
            raise
        except (UnsupportedError, ValueError, IndexError, ZeroDivisionError) as error:
            if str(error):  # or else a body has noted its own
                self._note(node, str(error))
            results = ()
        return [*results, *[MISSING] * len(node.output)]

    def _note(self, node: Any, cause: str) -> None:
        """One within a standard operator's definition is that operator's."""
        names = [
            name for name in [*self._calls, _name_of(node)] if name not in self.state.functions
        ]
        inner = f"it needs {names[-1]}, and " * (len(names) > 1)
        self.state.problems[f"{names[0] if names else _name_of(node)} ({inner}{cause})"].append(
            self.layer
        )

    def _note_unknown_operators(self, node: Any) -> None:
        for inner in _all_nodes([node]):
            name, schema = _name_of(inner), self._find_schema(inner)
            is_defined = schema and (schema.has_function or schema.has_context_dependent_function)
            if not (
                name in RULES
                or name in self.state.functions
                or is_defined
                or find_registration(name)
            ):
                self._note(inner, "there is no such operator here")

    def _find_schema(self, node: Any) -> Any:
        domain = _domain_of(node)
        try:
            return onnx.defs.get_schema(node.op_type, self.frame.opsets.get(domain, 0), domain)
        except onnx.defs.SchemaError:
            return None

    def _apply_rule(self, node: Any, inputs: list[Any], stored: Mapping[str, Any]) -> Any:
        name, cause = _name_of(node), "there is no such operator here"
        attributes = {key: _plain_value(attribute) for key, attribute in stored.items()}
        if name in self.state.functions:
            return self._call(name, self.state.functions[name], inputs, stored)
        if rule := RULES.get(name):
            while inputs and inputs[-1] is None:
                inputs = inputs[:-1]
            try:
                inspect.signature(rule).bind(self, *inputs, **attributes)
            except TypeError as error:
                cause = f"this form of it is not supported: {error}"
            else:
                if (results := rule(self, *inputs, **attributes)) is not NotImplemented:
                    return results
        elif find_registration(name):
            return apply_custom(self, name, {**dict(enumerate(filter(None, inputs))), **attributes})
        if (schema := self._find_schema(node)) and (
            body := self._define(schema, node, inputs, stored)
        ):
            defaults = {
                k: a.default_value for k, a in schema.attributes.items() if a.default_value.type
            }
            return self._call(name, body, inputs, {**defaults, **stored})
        raise UnsupportedError(cause)

    def _define(self, schema: Any, node: Any, inputs: list[Any], stored: Mapping[str, Any]) -> Any:
        """The standard's own definition of an operator in terms of others, if it has one."""
        if schema.has_function:
            body = schema.get_function_with_opset_version(max(schema.function_opset_versions))
        elif schema.has_context_dependent_function:
            call = helper.make_node(node.op_type, node.input, node.output, domain=node.domain)
            for key, attribute in stored.items():
                call.attribute.add().CopyFrom(attribute)
                call.attribute[-1].name = key
            types = [_describe_type(value).SerializeToString() for value in inputs]
            version = max(schema.context_dependent_function_opset_versions)
            body = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), types
            )
        else:
            return None
        return onnx.FunctionProto.FromString(body) if body else None

    def _call(self, name: str, function: Any, inputs: list[Any], given: Mapping[str, Any]) -> Any:
        if len(self._calls) >= _MOST_CALL_DEPTH:
            raise FormatError(f"its functions call each other more than {_MOST_CALL_DEPTH} deep")
        names = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        attributes = {attribute.name: attribute for attribute in function.attribute_proto} | dict(
            given
        )
        made = {output for node in function.node for output in node.output} | names.keys()
        wanted = zip(function.output, self.node.output, strict=False)
        outputs = [inner if outer and inner in made else "" for inner, outer in wanted]
        opsets = {**self.frame.opsets, **read_opsets(function)}
        self._calls.append(name)
        try:
            return tuple(self._walk(_Frame(function.node, outputs, names, opsets, attributes)))
        finally:
            self._calls.pop()


def _plain_value(attribute: Any) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _describe_type(value: Any) -> Any:
    if not isinstance(value, Value):
        return onnx.TypeProto()
    given: Type = value.type
    shape = [size if isinstance(size, int) else str(size) for size in given.shape]
    return helper.make_tensor_type_proto(
        helper.np_dtype_to_tensor_dtype(np.dtype(given.dtype)), shape
    )
