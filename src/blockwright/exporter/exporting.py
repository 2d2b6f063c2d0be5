"""`bw.export`"""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from blockwright.core.errors import CheckFailedError
from blockwright.core.files import PathLike, atomic_path
from blockwright.cpu import dtypes
from blockwright.cpu.packed import STORAGE_TYPES
from blockwright.exporter import rules  # noqa: F401 (it fills the table)
from blockwright.exporter.capture import Flat, captured
from blockwright.exporter.checking import Checker, error_of
from blockwright.exporter.lines import NotingLines
from blockwright.exporter.symbols import Symbols, UnsupportedError
from blockwright.exporter.translation import Translation
from blockwright.jit.scalars import f32
from blockwright.program import file
from blockwright.program.definition import Definition, Notes
from blockwright.program.graph import VALUE_TYPES, Graph, Value, constant
from blockwright.program.passes import optimised, storage
from blockwright.runtime.program import load

_HALVES = torch.float16, torch.bfloat16


@dataclass(frozen=True)
class ExportReport:
    """An error is the largest difference from PyTorch, as a share of the outputs' size."""

    signature: str
    file_bytes: int
    error: float
    """With float32 weights, at each of the sizes that were checked."""
    stored_error: float
    """Of the file as it was written, on the example."""


@dataclass(frozen=True)
class Extras:
    """What a workflow knows of a model, besides its graph."""

    notes: Notes = Notes()  # noqa: RUF009 (it is frozen)
    tokenizer: bytes | None = None
    most: Mapping[str, int] | None = None
    """Limits on named sizes."""


@contextmanager
def _for_inference(model: nn.Module) -> Iterator[nn.Module]:
    """In eval mode, in float32 and on the CPU. The model itself ends as it was."""
    model = getattr(model, "_orig_mod", model)
    tensors = [*model.parameters(), *model.buffers()]
    if any(own.dtype in _HALVES or not own.is_cpu for own in tensors):
        model = copy.deepcopy(model).float().cpu()
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield model.eval()
    finally:
        for module, mode in modes.items():
            module.training = mode


def _example(tensor: Tensor, name: str) -> np.ndarray:
    tensor = tensor.float() if tensor.dtype in _HALVES else tensor
    if (dtype := str(tensor.dtype).removeprefix("torch.")) not in VALUE_TYPES:
        raise TypeError(f"{name} has dtype {dtype}, but a program takes {', '.join(VALUE_TYPES)}")
    return np.array(tensor.numpy(force=True), order="C")


def _with_a_batch(flat: Flat, arrays: list[np.ndarray], axes: Sequence[Any]) -> list[np.ndarray]:
    """The tracer takes a size of 1 to be fixed, so a batch of one is doubled if it can be."""
    varies = [(own.get(0) if isinstance(own, Mapping) else own and own[0]) for own in axes]
    doubles = [bool(dim) and own.shape[:1] == (1,) for dim, own in zip(varies, arrays, strict=True)]
    if not (doubles and doubles[0]):
        return arrays
    doubled = [
        np.concatenate([own, own]) if is_one else own
        for own, is_one in zip(arrays, doubles, strict=True)
    ]
    try:
        flat(*map(torch.tensor, doubled))
    except Exception:
        return arrays
    return doubled


def _translated(exported: ExportedProgram, flat: Flat, axes: Sequence[Any]) -> Definition:
    signature, problems = exported.graph_signature, dict[str, None]()
    nodes = [node for node in exported.graph.nodes if node.op == "placeholder"]
    pairs = list(zip(nodes, signature.input_specs, strict=True))
    fakes = [node.meta["val"] for node, spec in pairs if spec.kind == InputKind.USER_INPUT]
    symbols = Symbols(fakes, axes)
    translation = Translation(symbols, problems)
    inputs = tuple(Value(translation.type_of(own)) for own in fakes)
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
        outputs = translation.walk(exported.graph_module, arguments)
    except UnsupportedError:
        assert problems
    for spec in signature.output_specs:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            problems[f"changing {spec.target}, since a program keeps nothing between requests"] = (
                None
            )
    if problems:
        listed = "".join(f"\n  {own}" for own in problems)
        raise UnsupportedError(f"the model uses what cannot be exported:{listed}")
    kinds = (spec.kind for spec in signature.output_specs)
    outputs = tuple(
        own for own, kind in zip(outputs, kinds, strict=True) if kind == OutputKind.USER_OUTPUT
    )
    names = flat.input_names, flat.output_names
    return Definition(
        optimised(Graph(inputs, outputs)), *names, symbols.ranges, symbols.conditions()
    )


def _traced(flat: Flat, arrays: list[np.ndarray], axes: Sequence[Any]) -> Definition:
    def attempt() -> Definition:
        return _translated(captured(flat, list(map(torch.tensor, arrays)), axes), flat, axes)

    try:
        return attempt()
    except UnsupportedError as error:
        message = str(error)
    # Once more for the exact lines, which is slower, and which some models do not allow.
    flat.watching = NotingLines
    try:
        with suppress(ValueError), torch.fx.traceback.preserve_node_meta():
            attempt()
    except UnsupportedError as error:
        message = str(error)
    raise ValueError(message)


def export(
    model: nn.Module,
    args: Sequence[Any] | Tensor,
    path: PathLike,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    weights: str = "float32",
    embeddings: str | None = None,
    tolerance: float = 1e-3,
) -> ExportReport:
    """Write `model` as a `.bwx` program, once that agrees with PyTorch on the example.

    `args`, `kwargs` and `dynamic_shapes` are as `torch.export.export` takes them. By default the
    first axis of each input may vary, and the second of those with two or three. `weights` and
    `embeddings` are stored as "float32", "float16", "bfloat16" or "int8".
    """
    options = dynamic_shapes, weights, embeddings, tolerance
    return export_with(Extras(), model, args, path, kwargs, *options)


def export_with(
    extras: Extras,
    model: nn.Module,
    args: Sequence[Any] | Tensor,
    path: PathLike,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    weights: str,
    embeddings: str | None,
    tolerance: float,
) -> ExportReport:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(args, Tensor | tuple | list):
        raise TypeError(f"args must be a tuple of example inputs, got {type(args).__name__}")
    if not isinstance(tolerance, float | int) or not tolerance >= 0:
        raise ValueError(f"tolerance must be a number that is not negative, got {tolerance!r}")
    of_weights = dtypes.named(weights, STORAGE_TYPES, "weights")
    of_tables = dtypes.named(embeddings or weights, STORAGE_TYPES, "embeddings")
    with atomic_path(path) as temporary, _for_inference(model) as ready:
        flat = Flat(ready, (args,) if isinstance(args, Tensor) else args, kwargs or {})
        arrays = list(map(_example, flat.examples, flat.input_names))
        axes = flat.axes(dynamic_shapes)
        flat(*map(torch.tensor, arrays))  # so that a wrong example fails in the model's own words
        arrays = _with_a_batch(flat, arrays, axes)
        definition = _traced(flat, arrays, axes)
        ranges = {
            name: (low, min(high, (extras.most or {}).get(name, high)))
            for name, (low, high) in definition.ranges.items()
        }
        checker = Checker(flat, replace(definition, ranges=ranges), arrays, tolerance)
        checker.check()
        batches = checker.can_batch()
        pad = getattr(getattr(ready, "config", None), "pad_token_id", None)
        fills = {"input_ids": pad if isinstance(pad, int) and pad > 0 else 0}
        notes = replace(
            extras.notes, batches=batches, padding=checker.padding(fills) if batches else {}
        )
        graph = definition.graph
        if (of_weights, of_tables) != (f32, f32):
            graph = storage.narrowed(graph, of_weights, of_tables)
        tokenizer = None if extras.tokenizer is None else np.frombuffer(extras.tokenizer, np.uint8)
        definition = replace(checker.definition, graph=graph, notes=notes, tokenizer=tokenizer)
        file.write(definition, temporary)

        found = load(temporary)(*arrays).values()
        pairs = [own for own in zip(found, checker.wanted, strict=True) if own[1].dtype.kind == "f"]
        stored_error = max((error_of(*own) for own in pairs), default=0)
        if stored_error == np.inf:
            raise CheckFailedError(f"with {weights} weights, the results are no longer finite")
        size = os.path.getsize(temporary)
    return ExportReport(definition.signature, size, checker.error, stored_error)
