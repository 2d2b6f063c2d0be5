"""`bw.from_onnx`: translate a graph, optimise it, and make its program."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from blockwright.core.arguments import as_int
from blockwright.core.errors import FormatError
from blockwright.core.extras import require
from blockwright.core.files import PathLike
from blockwright.finishing.calibration import check_items
from blockwright.finishing.precision import Precision
from blockwright.finishing.writing import (
    Example,
    ExportReport,
    ModelMetadata,
    OnStage,
    finish_program,
    ignore_stage,
)
from blockwright.program.definition import Definition
from blockwright.program.graph import Type
from blockwright.program.notes import Notes, parse_prompts
from blockwright.program.passes import run_passes
from blockwright.program.printing import print_program
from blockwright.runtime import Program, assemble
from blockwright.tasks.programs import ProgramModel

_EXAMPLE = "A fine film, and one that I would see again."
_TRIED_SIZES = 8, 64, 224
_TRIED_BATCH = 2


@dataclass(frozen=True)
class ImportSettings:
    source: Any
    precision: Precision
    file: str | None = None
    revision: str | None = None
    sizes: Mapping[str, int] = field(default_factory=dict)
    pooling_from: str | None = None
    max_length: int | None = None
    prompts: Sequence[str] = ()


def _make_up_array(name: str, wanted: Type, rng: np.random.Generator) -> np.ndarray:
    if wanted.dtype == "float32":
        return rng.standard_normal(wanted.dims).astype(np.float32)
    is_mask = "mask" in name.lower()
    return np.asarray(
        np.ones(wanted.dims) if is_mask else rng.integers(2, size=wanted.dims), wanted.dtype
    )


def _make_example(program: Program) -> Example | None:
    """None if no made-up input runs, or if a loop might never end on one."""
    definition, rng = program._definition, np.random.default_rng(0)
    firsts = {str(value.shape[0]) for value in definition.graph.inputs if value.shape}
    for size in () if program._may_not_end else _TRIED_SIZES[: 3 if definition.ranges else 1]:
        limits = definition.ranges.items()
        sizes = {
            name: min(_TRIED_BATCH if name in firsts else size, most) for name, (_, most) in limits
        }
        with suppress(ValueError):
            arrays = [
                _make_up_array(name, x.bind_sizes(sizes), rng) for name, x in program.inputs.items()
            ]
            if definition.tokenizer is not None:
                rows = program._tokenizer.encode_batch([_EXAMPLE] * _TRIED_BATCH)
                shapes = [array.shape[0] for array in arrays]
                arrays = [
                    ids[:n].astype(x.dtype) for ids, n, x in zip(rows, shapes, arrays, strict=True)
                ]
            return Example(arrays, list(program(*arrays).values()))
    return None


def import_model(
    settings: ImportSettings,
    read_data: Callable[[Program], Iterable[Any]] | None = None,
    announce: Callable[[str], object] = lambda line: None,
    on_stage: OnStage = ignore_stage,
) -> tuple[Definition, ExportReport]:
    """`read_data` gives the items that calibrate int8, from the float32 program."""
    require("onnx", extra="onnx", purpose="importing an ONNX graph")
    from blockwright.importer.defining import translate_model
    from blockwright.importer.settings import ModelSettings
    from blockwright.importer.source import open_source

    on_stage("Reading the graph", 0)
    precision, prompts = settings.precision, parse_prompts(settings.prompts)
    source = open_source(settings.source, settings.file, settings.revision)
    saved = source.files and ModelSettings(source.files, settings.pooling_from, announce)
    on_stage("Translating its operators", 0.2)
    known, name = saved.known_shapes if saved else {}, source.name
    try:
        definition, is_quantised = translate_model(
            source.model,
            source.find_file,
            settings.sizes,
            known,
            drops_rounding=precision.rounds_inputs,
        )
    except FormatError as error:
        raise FormatError(f"cannot import {name}: {error}") from None
    del source
    if is_quantised and not precision.rounds_inputs:
        announce(
            "The graph is quantised, but will multiply in floats. --activations int8 is faster."
        )
    metadata = ModelMetadata()
    if saved:
        definition, metadata = saved.apply(definition, settings.max_length, prompts)
    if metadata.tokenizer is None and (
        settings.prompts or settings.max_length or settings.pooling_from
    ):
        raise ValueError(
            "--prompt, --max-length and --pooling-from need a model with a tokenizer; put its "
            "config.json and tokenizer.json beside the graph"
        )
    on_stage("Optimising", 0.4)
    definition = metadata.limit_sizes(replace(definition, graph=run_passes(definition.graph)))
    tokenizer = None if metadata.tokenizer is None else np.frombuffer(metadata.tokenizer, np.uint8)
    plain = Program(replace(definition, notes=metadata.notes, tokenizer=tokenizer))

    def read_items(notes: Notes) -> Iterable[Any]:
        assert read_data
        # A file of tensors has a record in each row only if the program is known to batch.
        reader = plain._with_notes(batches=notes.batches)
        return ProgramModel(reader).prepare(read_data(reader))

    example, read = _make_example(plain), read_items if read_data else None
    return finish_program(definition, example, precision, metadata, read, on_stage)


def from_onnx(
    source: Any,
    path: PathLike | None = None,
    *,
    storage: str | None = None,
    embeddings: str | None = None,
    activations: str = "float32",
    data: Iterable[Any] | None = None,
    sizes: Mapping[str, int] | None = None,
    file: str | None = None,
    revision: str | None = None,
    pooling_from: str | None = None,
) -> Program:
    """Make a program of an ONNX graph, without PyTorch. It needs the `[onnx]` extra.

    The program has the graph's inputs and outputs. If the graph belongs to a Hugging Face model,
    it also gets that model's tokenizer, labels and preprocessing, so `bw.pipeline` takes it; an
    embedding model's one output is then its pooled `embedding`.

    Args:
        source: An `.onnx` file, its bytes or a `ModelProto`; or a folder or a name on the Hugging
            Face hub that has `onnx/model.onnx` or `model.onnx`.
        path: A `.bwx` file to write too.
        storage, embeddings, activations, data: As `bw.export` takes them.
        sizes: Numbers for some of the graph's named sizes, such as `{"height": 224}`.
        file: Another graph of the folder or the hub's model, such as "onnx/model_quantized.onnx".
        revision: The branch, tag or commit of a model on the hub.
        pooling_from: A sentence-transformers model, on the hub or in a folder, whose pooling and
            length limit an encoder gets.

    Returns:
        The program.

    Raises:
        FormatError: If the graph or its external data is damaged, or its opset is below 11.
        ValueError: If it uses what a program cannot do. The message lists every such operator.
        OSError: If a file cannot be read or written.
    """
    precision = Precision.parse(storage, embeddings, activations)
    if data is not None:
        precision.check_takes_data()
        check_items(data)
    fixed = {name: as_int(size, f"the size {name!r}", 1) for name, size in (sizes or {}).items()}
    settings = ImportSettings(source, precision, file, revision, fixed, pooling_from)
    definition, _ = import_model(settings, None if data is None else lambda _: data)
    program = assemble(*print_program(definition))
    if path is not None:
        program.save(path)
    return program
