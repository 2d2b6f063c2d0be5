"""From a float32 program to its final form, and the report on that."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from blockwright.core.errors import CheckFailedError
from blockwright.core.files import PathLike
from blockwright.cpu.common.dtypes import scalar_of
from blockwright.finishing import batching, entries
from blockwright.finishing.agreement import label_agreement, lowest_cosine
from blockwright.finishing.calibration import Calibration, calibrate
from blockwright.finishing.four_bits import round_layers
from blockwright.finishing.precision import Precision
from blockwright.finishing.smoothing import choose_inputs, smoothed_layers
from blockwright.finishing.trials import Arrays, relative_error
from blockwright.program import file
from blockwright.program.definition import Definition
from blockwright.program.graph import Value
from blockwright.program.notes import Notes
from blockwright.program.passes.storage import LayerChoice
from blockwright.program.printing import print_program
from blockwright.runtime.program import assemble
from blockwright.tasks import TASKS

OnStage = Callable[[str, float], object]
"""Is told what export is doing now, and the share of the whole that is done."""


@dataclass(frozen=True)
class ExportReport:
    """What `bw.export` wrote, and how far its results are from PyTorch's.

    Each error is that of the worst element: its difference from PyTorch's, divided by its size plus
    the mean size of that output. To judge narrow types, read `cosine` and `label_agreement` first.
    A row is a vector along an output's last axis.

    Args:
        signature, file_bytes, error, stored_error, float_layers, cosine, label_agreement: As the
            attributes.
        smoothed_layers, calibration_items, generation_obstacle: As the attributes.

    Attributes:
        signature: The program's inputs and outputs with their types, and any limits on its sizes.
        file_bytes: The size of the file.
        error: The error with float32 weights, over all the sizes that were checked.
        stored_error: The error of the file as it was written, on the example. It shows what
            narrower weights and activations cost, and `tolerance` does not apply to it.
        float_layers: With narrow activations, the names of the layers that still multiply in
            float32.
        cosine: The mean cosine similarity between the file's rows and PyTorch's, on the example,
            for the output where it is lowest. It is None if no row has two or more floats.
        label_agreement: The share of the first output's rows that give the same label as PyTorch's,
            on the example. For `bw.export`, a row's label is the position of its largest element.
            It is None if that output has no such rows, or is known not to hold logits.
        smoothed_layers: The names of the int8 layers that scale each input before they round it,
            so that a few large inputs do not drown the rest.
        calibration_items: How many items of `data` were run.
        generation_obstacle: Why a language model's file gives only logits, and cannot generate.
    """

    signature: str
    file_bytes: int
    error: float
    stored_error: float
    float_layers: tuple[str, ...] = ()
    cosine: float | None = None
    label_agreement: float | None = None
    smoothed_layers: tuple[str, ...] = ()
    calibration_items: int = 0
    generation_obstacle: str = ""


@dataclass(frozen=True)
class ModelMetadata:
    """What a workflow knows of a model, besides its graph."""

    notes: Notes = Notes()  # noqa: RUF009 (it is frozen)
    tokenizer: bytes | None = None
    size_limits: Mapping[str, int] = field(default_factory=dict)
    """The most that named sizes may be."""
    pad_token: int = 0

    def limit_sizes(self, definition: Definition) -> Definition:
        ranges = {
            name: (low, min(high, self.size_limits.get(name, high)))
            for name, (low, high) in definition.ranges.items()
        }
        return replace(definition, ranges=ranges)


class Example(NamedTuple):
    inputs: Arrays
    outputs: Arrays
    """What the source model gives for them."""
    error: float = 0.0
    """The float32 program's, against that model."""


def ignore_stage(stage: str, share: float) -> None:
    pass


def _choose_layers(
    definition: Definition, calibration: Calibration, precision: Precision, on_stage: OnStage
) -> dict[Value, LayerChoice]:
    if not precision.rounds_inputs:
        return {}
    # Models that generate have outliers on some tokens only, which smoothing cannot remove.
    rotates = precision.has_nibbles or definition.notes.generation is not None
    samples, weight_format = calibration.samples, precision.weight_format
    choices = choose_inputs(definition.graph, samples, weight_format, rotates=rotates)
    if not precision.has_nibbles:
        return choices

    def on_part(stage: str, share: float) -> None:
        on_stage(stage, 0.8 + 0.15 * share)

    return round_layers(definition, choices, calibration, precision, on_part)


def finish_program(
    definition: Definition,
    example: Example | None,
    precision: Precision,
    metadata: ModelMetadata,
    read_data: Callable[[Notes], Iterable[Any]] | None,
    on_stage: OnStage,
) -> tuple[Definition, ExportReport]:
    """With no example, nothing is tried, so items run one at a time. The report has no size yet."""
    on_stage("Trying batches and padding", 0.7)
    batches, padding = False, {}
    if example and (batches := batching.can_batch(definition, example.inputs)):
        fills = {"input_ids": metadata.pad_token}
        padding = batching.find_padding(definition, example.inputs, fills)
    definition = replace(
        definition,
        graph=precision.reshape_layers(definition.graph),
        notes=replace(metadata.notes, batches=batches, padding=padding),
        tokenizer=None
        if metadata.tokenizer is None
        else np.frombuffer(metadata.tokenizer, np.uint8),
    )
    if example:
        definition = entries.note_obstacle(definition, example.inputs)
    calibration = Calibration(0, {})
    if read_data:
        data = read_data(definition.notes)
        on_stage("Calibrating", 0.75)
        calibration = calibrate(definition, data, sums_moments=precision.has_nibbles)
    choices = _choose_layers(definition, calibration, precision, on_stage)
    on_stage("Storing the weights", 0.95)
    definition = replace(definition, graph=precision.store_weights(definition.graph, choices))
    definition = entries.add_entries(definition, precision.cache_type)
    report = ExportReport(
        definition.signature,
        0,
        example.error if example else 0.0,
        0.0,
        precision.float_layers(definition.graph),
        smoothed_layers=smoothed_layers(definition.graph),
        calibration_items=calibration.items,
        generation_obstacle=settings.obstacle if (settings := definition.notes.generation) else "",
    )
    return definition, _add_agreement(report, definition, example, precision) if example else report


def _add_agreement(
    report: ExportReport, definition: Definition, example: Example, precision: Precision
) -> ExportReport:
    # From the file's text and tensors. Windows cannot rename or delete a file that is mapped.
    results = assemble(*print_program(definition))(*example.inputs).values()
    pairs = list(zip(results, example.outputs, strict=True))
    error = max((relative_error(*pair) for pair in pairs if pair[1].dtype.kind == "f"), default=0)
    if error == np.inf:
        weights = scalar_of(precision.weight_format)
        raise CheckFailedError(f"with {weights} weights, the results are no longer finite")
    # An image model's example is noise, whose label the least change can turn.
    notes = definition.notes
    agreement = None if notes.preprocessing else label_agreement(TASKS[notes.task], *pairs[0])
    return replace(
        report, stored_error=error, cosine=lowest_cosine(pairs), label_agreement=agreement
    )


def write_program(definition: Definition, report: ExportReport, path: PathLike) -> ExportReport:
    file.write(definition, path)
    return replace(report, file_bytes=os.path.getsize(path))
