"""`blockwright export` for an ONNX graph."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from blockwright.finishing.calibration import shuffle_items
from blockwright.finishing.writing import ExportReport, OnStage, write_program
from blockwright.formats.texts import Columns
from blockwright.importer.importing import ImportSettings, import_model
from blockwright.runtime import Program
from blockwright.tasks import OTHER
from blockwright.tasks.datasets import DataOptions
from blockwright.tasks.files.evaluation import read_dataset


def run_import(
    settings: ImportSettings,
    path: Path,
    data: Path | None,
    columns: Columns,
    announce: Callable[[str], object],
    on_stage: OnStage,
) -> ExportReport:
    def read_data(program: Program) -> Iterable[Any]:
        dataset = read_dataset(program, Path(str(data)), DataOptions(columns, wants_labels=False))
        announce(dataset.summary)
        return shuffle_items(dataset.items)

    definition, report = import_model(settings, read_data if data else None, announce, on_stage)
    if definition.notes.task == OTHER.name:  # its output may be no logits
        report = replace(report, label_agreement=None)
    return write_program(definition, report, path)
