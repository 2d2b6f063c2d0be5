"""`bw.export`: trace a model, check its program against it, and write the file."""

import copy
import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from blockwright.core.files import PathLike, atomic_path
from blockwright.exporter.capture import FlatModel
from blockwright.exporter.checking import ProgramChecker
from blockwright.exporter.defining import define_program
from blockwright.exporter.snapshot import ModelSnapshot
from blockwright.finishing.calibration import check_items
from blockwright.finishing.precision import Precision
from blockwright.finishing.writing import (
    Example,
    ModelMetadata,
    OnStage,
    finish_program,
    ignore_stage,
    write_program,
)
from blockwright.finishing.writing import ExportReport as ExportReport
from blockwright.interop import compat
from blockwright.program.definition import Definition
from blockwright.program.graph import VALUE_TYPES
from blockwright.program.passes import run_passes

_HALVES = torch.float16, torch.bfloat16


@contextmanager
def _inference_model(
    model: nn.Module, is_disposable: bool
) -> Iterator[tuple[nn.Module, ModelSnapshot]]:
    """In eval mode, in float32 and on the CPU. Unless disposable, the model ends as it was."""
    model = compat.unwrap_compiled(model)
    tensors = [*model.parameters(), *model.buffers()]
    if any(tensor.dtype in _HALVES or not tensor.is_cpu for tensor in tensors):
        model = copy.deepcopy(model).float().cpu()
    modes = {module: module.training for module in model.modules()}
    snapshot = ModelSnapshot(nn.Module() if is_disposable else model)
    # TransformerEncoder's fast path is not traced, and gives other values at padded places.
    was_fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield model.eval(), snapshot
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)
        snapshot.restore()
        for module, mode in modes.items():
            module.training = mode


def _example_as_array(tensor: Tensor, name: str) -> np.ndarray:
    tensor = tensor.float() if tensor.dtype in _HALVES else tensor
    if (dtype := str(tensor.dtype).removeprefix("torch.")) not in VALUE_TYPES:
        raise TypeError(f"{name} has dtype {dtype}, but a program takes {', '.join(VALUE_TYPES)}")
    return np.array(tensor.numpy(force=True), order="C")


def _double_single_batch(
    flat: FlatModel, arrays: list[np.ndarray], axes: Sequence[Any]
) -> list[np.ndarray]:
    """The tracer takes a size of 1 to be fixed, so a batch of one is doubled if it can be."""
    first_dims = [dims.get(0) if isinstance(dims, Mapping) else dims and dims[0] for dims in axes]
    pairs = zip(first_dims, arrays, strict=True)
    doubles = [bool(dim) and array.shape[:1] == (1,) for dim, array in pairs]
    if not (doubles and doubles[0]):
        return arrays
    doubled = [
        np.concatenate([array, array]) if is_one else array
        for array, is_one in zip(arrays, doubles, strict=True)
    ]
    try:
        flat(*map(torch.tensor, doubled))
    except Exception:
        return arrays
    return doubled


def _release_weights(model: nn.Module) -> None:
    """So that only the graph holds them."""
    for parameter in model.parameters():
        parameter.data = parameter.new_empty(0)
    gc.collect()  # the tracer's objects, and nodes that were folded away, lie in cycles


def _define_and_check(
    flat: FlatModel,
    arrays: list[np.ndarray],
    axes: Sequence[Any],
    metadata: ModelMetadata,
    tolerance: float,
    on_stage: OnStage,
    *,
    consumes: bool,
) -> tuple[Definition, Example]:
    on_stage("Tracing the model", 0.2)
    definition = metadata.limit_sizes(define_program(flat, arrays, axes))
    on_stage("Checking the program against PyTorch", 0.5)
    checker = ProgramChecker(flat, definition, arrays, tolerance)
    if consumes:
        _release_weights(flat)
    graph = run_passes(definition.graph, consumes=consumes)
    return checker.check(replace(definition, graph=graph))


def _accepts_shapes(definition: Definition, arrays: list[np.ndarray]) -> bool:
    with suppress(ValueError):
        definition.sizes_for([array.shape for array in arrays])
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
    data: Iterable[Any] | None = None,
    tolerance: float = 1e-3,
) -> ExportReport:
    """Write a model, dense or sparse, as a `.bwx` file that `bw.runtime.load` runs without PyTorch.

    The model is traced with `torch.export` in eval mode, in float32 and on the CPU. Whether or not
    export succeeds, its mode, dtype, device, weights, buffers and attributes are left as they were.
    Inputs are named after the arguments of `forward`, and outputs after their keys, or else
    `output_0` and so on. Nested names are joined, as in `pair_0`. Arguments that are not tensors
    keep the values given here. Whatever the model's code assumed of its sizes, such as an even
    length, is stored and checked on each call.

    Before anything is written, the program runs beside the model with float32 weights: on the
    example, at larger sizes, and with sizes of 1. If they differ only where some size is 1, the
    program refuses that size. Export also finds out whether the rows of a batch are independent and
    whether an `attention_mask` hides padding, since only then may `Program.map` batch and pad.

    Args:
        model: The model. A 16-bit one is widened, and its program takes float32.
        args: Example positional inputs, as a tuple, or a single tensor.
        path: The file to write. An existing one is replaced only if export succeeds.
        kwargs: Example keyword inputs.
        dynamic_shapes: Which sizes may vary, as `torch.export.export` takes it. By default the
            first axis of each input may, and so may the second axis of an input with two or three,
            unless the model fixes it. In the example, a second axis that varies must be 2 or more.
        storage: The type of the layers' weights: "float32", "float16", "bfloat16", "int8" with a
            scale for each output, or "int4", which implies int8 activations. The default is the
            type given as `activations`.
        embeddings: The type of the embedding tables, one of the first four. The default is the type
            of the weights, or int8 beside int4.
        activations: The type in which linear layers, convolutions and attention multiply:
            "float32", "bfloat16" or "int8". The last two need `storage` of the same type.
        data: Sample inputs that calibrate int8 activations, as items that `Program.map` takes. Each
            linear layer is smoothed as far as lowers its error on them. One whose error stays above
            5% keeps float32 activations, if that halves it. At most the first 512 items are run,
            and as few as 16 once a layer has seen 16,384 rows.
        tolerance: The largest error allowed with float32 weights, as `ExportReport` defines it.

    Returns:
        A report of the signature, the file's size, and how well it agrees with the model.

    Raises:
        TypeError: If an input or a parameter has a dtype that programs lack, such as an input in
            float64, if the model returns anything but tensors, or if `data` is not an iterable of
            its inputs.
        ValueError: If the model cannot be traced, uses operators that cannot be exported, or
            changes its buffers; or if an option is wrong. The message gives the source lines. Also
            if `data` is empty, holds an item that the program cannot take, or is given without
            int8 activations.
        CheckFailedError: If the program differs from the model by more than `tolerance`, or if its
            results are no longer finite with the narrower types.
    """
    precision = Precision.parse(storage, embeddings, activations)
    return export_model(
        model, args, path, kwargs, precision, ModelMetadata(), dynamic_shapes, tolerance, data
    )


def export_model(
    model: nn.Module,
    args: Sequence[Any] | Tensor,
    path: PathLike,
    kwargs: Mapping[str, Any] | None,
    precision: Precision,
    metadata: ModelMetadata,
    dynamic_shapes: Any = None,
    tolerance: float = 1e-3,
    data: Iterable[Any] | None = None,
    on_stage: OnStage = ignore_stage,
    *,
    is_disposable: bool = False,
) -> ExportReport:
    """A disposable model loses its weights to the program, which saves memory."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(args, Tensor | tuple | list):
        raise TypeError(f"args must be a tuple of example inputs, got {type(args).__name__}")
    if not isinstance(tolerance, float | int) or not tolerance >= 0:
        raise ValueError(f"tolerance must be a number that is not negative, got {tolerance!r}")
    if data is not None:
        precision.check_takes_data()
        check_items(data)
    with (
        atomic_path(path) as temporary,
        _inference_model(model, is_disposable) as (ready, snapshot),
    ):
        flat = FlatModel(ready, (args,) if isinstance(args, Tensor) else args, kwargs or {})
        arrays = list(map(_example_as_array, flat.examples, flat.input_names))
        axes = flat.axes(dynamic_shapes)
        try:
            flat(*map(torch.tensor, arrays))  # so that a wrong example gets the model's message
        finally:
            snapshot.note_first_call()
        settings = axes, metadata, tolerance, on_stage
        doubled = _double_single_batch(flat, arrays, axes)
        if doubled is not arrays:
            definition, example = _define_and_check(flat, doubled, *settings, consumes=False)
        if doubled is arrays or not _accepts_shapes(definition, arrays):  # a batch of one differs
            definition, example = _define_and_check(flat, arrays, *settings, consumes=is_disposable)
        elif is_disposable:
            _release_weights(flat)
        pad = getattr(getattr(ready, "config", None), "pad_token_id", None)
        metadata = replace(metadata, pad_token=pad if isinstance(pad, int) and pad > 0 else 0)
        read = None if data is None else lambda _: data
        finished = finish_program(definition, example, precision, metadata, read, on_stage)
        return write_program(*finished, temporary)
