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

from blockwright.core.errors import CheckFailedError
from blockwright.core.files import PathLike, atomic_path
from blockwright.exporter import batching
from blockwright.exporter.capture import Flat
from blockwright.exporter.checking import Checker, relative_error
from blockwright.exporter.defining import define_program
from blockwright.exporter.precision import Precision
from blockwright.jit.scalars import q8
from blockwright.program import file
from blockwright.program.definition import Definition, Notes
from blockwright.program.graph import VALUE_TYPES
from blockwright.program.operators import Conv, Linear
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
    float_layers: tuple[str, ...] = ()
    """With int8 activations, the layers that still multiply in float32."""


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
    # TransformerEncoder's fast path is not traced, and gives other values at padded places.
    was_fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield model.eval()
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)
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


def _checked(
    flat: Flat, arrays: list[np.ndarray], axes: Sequence[Any], extras: Extras, tolerance: float
) -> Checker:
    definition = define_program(flat, arrays, axes)
    ranges = {
        name: (low, min(high, (extras.most or {}).get(name, high)))
        for name, (low, high) in definition.ranges.items()
    }
    checker = Checker(flat, replace(definition, ranges=ranges), arrays, tolerance)
    checker.check()
    return checker


def _takes(definition: Definition, arrays: list[np.ndarray]) -> bool:
    with suppress(ValueError):
        definition.sizes_for([own.shape for own in arrays])
        return True
    return False


def export(
    model: nn.Module,
    args: Sequence[Any] | Tensor,
    path: PathLike,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    storage: str | None = None,
    embeddings: str | None = None,
    activations: str = "float32",
    tolerance: float = 1e-3,
) -> ExportReport:
    """Write `model` as a `.bwx` program, once that agrees with PyTorch on the example.

    `args`, `kwargs` and `dynamic_shapes` are as `torch.export.export` takes them. By default the
    first axis of each input may vary, and the second of those with two or three. `storage` is the
    weights' type and `embeddings` the tables': "float32", "float16", "bfloat16" or "int8". With
    "int8" `activations`, linear layers multiply in integers, and their weights are int8 too.
    """
    options = dynamic_shapes, Precision.named(storage, embeddings, activations), tolerance
    return export_with(Extras(), model, args, path, kwargs, *options)


def export_with(
    extras: Extras,
    model: nn.Module,
    args: Sequence[Any] | Tensor,
    path: PathLike,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    precision: Precision,
    tolerance: float,
) -> ExportReport:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(args, Tensor | tuple | list):
        raise TypeError(f"args must be a tuple of example inputs, got {type(args).__name__}")
    if not isinstance(tolerance, float | int) or not tolerance >= 0:
        raise ValueError(f"tolerance must be a number that is not negative, got {tolerance!r}")
    with atomic_path(path) as temporary, _for_inference(model) as ready:
        flat = Flat(ready, (args,) if isinstance(args, Tensor) else args, kwargs or {})
        arrays = list(map(_example, flat.examples, flat.input_names))
        axes = flat.axes(dynamic_shapes)
        flat(*map(torch.tensor, arrays))  # so that a wrong example fails in the model's own words
        checker = _checked(flat, _with_a_batch(flat, arrays, axes), axes, extras, tolerance)
        if not _takes(checker.definition, arrays):  # it behaves otherwise on a batch of one
            checker = _checked(flat, arrays, axes, extras, tolerance)
        definition, arrays = checker.definition, list(checker.example)
        pad = getattr(getattr(ready, "config", None), "pad_token_id", None)
        fills = {"input_ids": pad if isinstance(pad, int) and pad > 0 else 0}
        batches = batching.can_batch(definition, arrays)
        padding = batching.padding(definition, arrays, fills) if batches else {}
        notes = replace(extras.notes, batches=batches, padding=padding)
        graph = precision.applied(definition.graph)
        tokenizer = None if extras.tokenizer is None else np.frombuffer(extras.tokenizer, np.uint8)
        definition = replace(definition, graph=graph, notes=notes, tokenizer=tokenizer)
        file.write(definition, temporary)

        found = load(temporary)(*arrays).values()
        pairs = [own for own in zip(found, checker.wanted, strict=True) if own[1].dtype.kind == "f"]
        stored_error = max((relative_error(*own) for own in pairs), default=0)
        if stored_error == np.inf:
            raise CheckFailedError(
                f"with {precision.weights} weights, the results are no longer finite"
            )
        size = os.path.getsize(temporary)
    left = [own.layer for own in graph.all_nodes() if type(own.op) in (Linear, Conv)]
    left = left if precision.activations is q8 else []
    return ExportReport(definition.signature, size, checker.error, stored_error, tuple(left))
