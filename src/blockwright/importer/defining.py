"""From an ONNX model to a float32 graph, or to all that stands in the way."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from blockwright.core.errors import FormatError
from blockwright.importer import rules  # noqa: F401 (rules fills the table)
from blockwright.importer.tensors import FindFile, dtype_of
from blockwright.importer.translation import MISSING, ImportState, Translation, read_opsets
from blockwright.program.build.builder import UnsupportedError
from blockwright.program.definition import LARGEST_SIZE, Definition
from blockwright.program.graph import Graph, Type, Value
from blockwright.program.sizes import Size, names_in, size_named
from blockwright.runtime.text import TOKENIZER_INPUTS

OLDEST_OPSET = 11

KnownShapes = Mapping[str, tuple[int | None, ...]]
"""By input, sizes that are fixed although the graph leaves them open."""


class ImportedGraph(NamedTuple):
    definition: Definition
    """No pass has run on it."""
    is_quantised: bool


class _SizeNames:
    """ONNX's names for sizes are any text, and may be missing."""

    def __init__(self, fixed: Mapping[str, int]) -> None:
        self.sizes: dict[object, Size] = dict(fixed.items())
        self.ranges: dict[str, tuple[int, int]] = {}
        self.met = set[str]()

    def _add(self, wanted: str) -> Size:
        name = re.sub(r"\W+", "_", wanted, flags=re.ASCII).strip("_")[:40]
        name = name if name[:1].isalpha() and name not in ("min", "max", "div") else f"size_{name}"
        while name in self.ranges:
            name += "_"
        self.ranges[name] = 1, LARGEST_SIZE
        return size_named(name)

    def find(self, input_name: str, axis: int, dim: Any) -> Size:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        self.met.add(dim.dim_param)
        # A tokenizer's outputs have one shape, whatever the graph calls their sizes.
        is_tokens = input_name in TOKENIZER_INPUTS and axis < 2
        usual = (
            ("batch", "length")[axis] if is_tokens else f"{input_name}_{axis}" if axis else "batch"
        )
        is_own = dim.dim_param and not (
            is_tokens and dim.dim_param not in self.sizes and usual in self.sizes
        )
        key = dim.dim_param if is_own else usual if is_tokens else (input_name, axis)
        if key not in self.sizes:
            self.sizes[key] = self._add(usual if is_tokens else dim.dim_param or usual)
        if is_tokens:
            self.sizes.setdefault(usual, self.sizes[key])
        return self.sizes[key]


def _read_input(info: Any, names: _SizeNames, known: KnownShapes) -> Value:
    if info.type.WhichOneof("value") != "tensor_type":
        raise UnsupportedError("it is not a tensor")
    tensor = info.type.tensor_type
    if not tensor.HasField("shape"):
        raise UnsupportedError("its number of axes is not given")
    fixed = dict(enumerate(known.get(info.name, ())))
    shape = (
        dim.dim_value if dim.dim_value > 0 else fixed.get(axis) or names.find(info.name, axis, dim)
        for axis, dim in enumerate(tensor.shape.dim)
    )
    return Value(Type(dtype_of(tensor.elem_type), tuple(shape)))


def _list_problems(problems: Mapping[str, list[str]]) -> ValueError:
    lines = []
    for problem, (first, *others) in problems.items():
        more = f" and {len(others)} more" * bool(others)
        lines.append(f"\n  {problem}" + f", at {first}{more}" * bool(first))
    if any(word in problem for problem in problems for word in ("varies", "intricate")):
        lines.append("\nFixing some of its sizes may help, with --size NAME=N or sizes=.")
    return ValueError(f"the graph uses what cannot be imported:{''.join(lines)}")


def translate_model(
    model: Any,
    find_file: FindFile,
    sizes: Mapping[str, int],
    known: KnownShapes,
    *,
    drops_rounding: bool,
) -> ImportedGraph:
    """`sizes` fixes some of the graph's named sizes."""
    opsets, graph, names = read_opsets(model), model.graph, _SizeNames(sizes)
    if opsets.setdefault("", OLDEST_OPSET) < OLDEST_OPSET:
        raise FormatError(
            f"its opset is {opsets['']}, and {OLDEST_OPSET} or later is needed; "
            "onnx.version_converter can raise it"
        )
    functions = {
        f"{function.domain}.{function.name}".lstrip("."): function for function in model.functions
    }
    state = ImportState(functions, find_file, names.ranges, drops_rounding)
    t, inputs, given = Translation(state), {}, dict[str, Any]()
    stored = {tensor.name for tensor in graph.initializer}
    if graph.sparse_initializer:
        raise FormatError("it has sparse initializers, which are not supported")
    for info in (info for info in graph.input if info.name not in stored):
        try:
            inputs[info.name] = given[info.name] = _read_input(info, names, known)
        except (UnsupportedError, ValueError) as error:
            state.problems[f"the input {info.name!r} ({error})"].append("")
            given[info.name] = MISSING
    if unknown := sizes.keys() - names.met:
        listed = ", ".join(map(repr, sorted(names.met - {""}))) or "none"
        raise ValueError(f"the graph has no size called {min(unknown)!r}; it has {listed}")
    outputs = []
    with suppress(UnsupportedError):
        outputs = t.translate_graph(graph, given, opsets)
    for info, value in zip(graph.output, outputs, strict=False):
        if not isinstance(value, Value):
            state.problems[f"the output {info.name!r} (it is not a tensor)"].append("")
    if len(outputs) < len(graph.output) and not state.problems:
        state.problems["an output (its type is not supported)"].append("")
    if (
        len(outputs) < len(graph.output)
        or len(given) > len(inputs)
        or not all(isinstance(y, Value) for y in outputs)
    ):
        raise _list_problems(state.problems)
    used = {name for value in inputs.values() for size in value.shape for name in names_in(size)}
    definition = Definition(
        Graph(tuple(inputs.values()), tuple(outputs)),
        tuple(inputs),
        tuple(info.name for info in graph.output),
        {name: limits for name, limits in state.ranges.items() if name in used},
    )
    return ImportedGraph(definition, state.is_quantised)
