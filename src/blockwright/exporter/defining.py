"""From a model and an example to a plain program, or to all that stands in the way."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from blockwright.exporter import rules  # noqa: F401 (rules fills the table)
from blockwright.exporter.capture import FlatModel, capture_graph
from blockwright.exporter.lines import LineRecorder
from blockwright.exporter.symbols import Symbols
from blockwright.exporter.translation import Translation
from blockwright.program.build.builder import UnsupportedError
from blockwright.program.definition import Definition
from blockwright.program.graph import VALUE_TYPES, Graph, Value, constant


def _translate_program(
    exported: ExportedProgram, flat: FlatModel, axes: Sequence[Any]
) -> Definition:
    signature, problems = exported.graph_signature, dict[str, None]()
    nodes = [node for node in exported.graph.nodes if node.op == "placeholder"]
    pairs = list(zip(nodes, signature.input_specs, strict=True))
    fake_inputs = [node.meta["val"] for node, spec in pairs if spec.kind == InputKind.USER_INPUT]
    symbols = Symbols(fake_inputs, axes)
    translation = Translation(symbols, problems)
    inputs = tuple(Value(translation.type_of(fake)) for fake in fake_inputs)
    given, arguments = iter(inputs), list[Value | None]()
    state: Any = exported.state_dict | exported.constants
    stored: dict[object, Value] = {}
    for node, spec in pairs:
        if spec.kind == InputKind.USER_INPUT:
            arguments.append(next(given))
        elif not node.users:
            arguments.append(None)
        else:
            tensor = state[spec.target]
            tensor = tensor.float() if tensor.dtype == torch.float64 else tensor
            key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            if str(tensor.dtype).removeprefix("torch.") not in VALUE_TYPES:
                raise TypeError(f"{spec.target} has dtype {tensor.dtype}, which cannot be exported")
            arguments.append(stored.setdefault(key, constant(tensor.numpy(force=True))))
    outputs: tuple[Value, ...] = ()
    try:
        outputs = translation.translate_graph(exported.graph_module, arguments)
    except UnsupportedError:
        assert problems
    for spec in signature.output_specs:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            problem = f"changing {spec.target}, since a program keeps nothing between requests"
            problems[problem] = None
    if problems:
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise UnsupportedError(f"the model uses what cannot be exported:{listed}")
    is_returned = (spec.kind == OutputKind.USER_OUTPUT for spec in signature.output_specs)
    outputs = tuple(compress(outputs, is_returned))
    names = flat.input_names, flat.output_names
    return Definition(Graph(inputs, outputs), *names, symbols.ranges, symbols.conditions())


def define_program(flat: FlatModel, arrays: list[np.ndarray], axes: Sequence[Any]) -> Definition:
    def attempt(*, always_decomposes: bool) -> Definition:
        tensors = list(map(torch.tensor, arrays))
        captured = capture_graph(flat, tensors, axes, always_decomposes=always_decomposes)
        return _translate_program(captured, flat, axes)

    try:
        return attempt(always_decomposes=False)
    except UnsupportedError as error:
        message = str(error)
    # Once more for the exact lines, which is slower, and which some models do not allow.
    # Decomposing also drops unused operators, and those may have been all that stood in the way.
    flat.call_context = LineRecorder
    try:
        with suppress(ValueError), torch.fx.traceback.preserve_node_meta():
            return attempt(always_decomposes=True)
    except UnsupportedError as error:
        message = str(error)
    finally:
        flat.call_context = nullcontext
    raise ValueError(message)
