"""`blockwright export`"""

import gc
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from blockwright.cli.model_options import MaxLength, Prompts, Revision
from blockwright.cli.output import JsonFlag, errors, print_json, results, stage_bar
from blockwright.cli.text_options import Delimiter, Encoding, Header, Quotes, TextColumns, announce
from blockwright.core.errors import MissingExtraError
from blockwright.core.extras import require
from blockwright.core.files import check_writable
from blockwright.core.units import format_bytes
from blockwright.formats import options
from blockwright.formats.texts import Columns
from blockwright.weights.table import describe_storages

if TYPE_CHECKING:
    from blockwright.finishing.writing import ExportReport

_LOW_COSINE, _LARGE_ERROR = 0.99, 0.25

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def _describe_narrowing(report: "ExportReport", source: str) -> str:
    """In the terms in which the results are used. The worst element is only for a lone score."""
    figures = []
    if report.label_agreement is not None:
        figures.append(f"{report.label_agreement:.0%} of the labels or tokens are {source}'s")
    if report.cosine is not None:
        figures.append(f"the cosine similarity with {source}'s outputs is {report.cosine:.4f}")
    worst = f"the largest difference is {report.stored_error:.2%} of the outputs' magnitude"
    return f"With the narrow types, on two examples, {' and '.join(figures) or worst}."


def _describe_calibration(report: "ExportReport") -> str:
    count = report.calibration_items
    return (
        f"Calibrated on {count} item{'s' * (count != 1)}. Layers smoothed: "
        f"{len(report.smoothed_layers)}; left in float32: {len(report.float_layers)}."
    )


def _has_changed_much(report: "ExportReport") -> bool:
    if report.cosine is None:
        return report.stored_error > _LARGE_ERROR
    return report.cosine < _LOW_COSINE


def _is_onnx(model: str, revision: str | None) -> bool:
    if model.lower().endswith(".onnx") and not Path(model).is_dir():
        return True
    if model.lower().endswith(".safetensors") and Path(model).is_file():
        raise ValueError(
            f"{model} is only weights; give a Hugging Face model's folder, or in Python, "
            "load the model and call bw.export"
        )
    try:
        require("huggingface_hub", extra="hf", purpose="blockwright export")
    except MissingExtraError as error:
        raise MissingExtraError(f"{error}. For a model in ONNX, [onnx] is enough") from None
    from blockwright.formats.model_files import ModelFiles

    return ModelFiles(model, revision).has_only_onnx()


def export(
    model: Annotated[
        str,
        typer.Argument(
            help="A name on the Hugging Face hub, a folder, prune's output or an .onnx file."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .bwx file to write.")],
    storage: Annotated[
        str | None,
        typer.Option(
            help=f"Store weights as {describe_storages()}, or with int8 activations as int4.",
            show_default="as --activations",
        ),
    ] = None,
    embeddings: Annotated[
        str | None,
        typer.Option(
            help=f"Store embedding tables as {describe_storages()}.", show_default="as --storage"
        ),
    ] = None,
    activations: Annotated[
        str, typer.Option(help="Multiply in float32, bfloat16 or int8. int8 suits 16x4 blocks.")
    ] = "float32",
    data: Annotated[
        Path | None,
        typer.Option(
            help="Typical input, to calibrate int8 or int4, in a form that evaluate takes. "
            "It needs no labels."
        ),
    ] = None,
    text_column: TextColumns = None,
    encoding: Encoding = None,
    header: Header = None,
    delimiter: Delimiter = None,
    quotes: Quotes = None,
    max_length: MaxLength = None,
    prompt: Prompts = None,
    revision: Revision = None,
    onnx_file: Annotated[
        str | None,
        typer.Option(
            help="Import this ONNX graph of the model, such as onnx/model_quantized.onnx.",
            show_default="its graph, if it has no other weights",
        ),
    ] = None,
    pooling_from: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Give an ONNX encoder this model's pooling."),
    ] = None,
    size: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=N", help="Fix one of an ONNX graph's named sizes."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Export a text, image or speech model, or an ONNX graph, to a file that needs no PyTorch.

    If a PyTorch model's float32 file differs from it, nothing is written, and the exit status is 1.
    What narrower types cost is printed, and is yours to judge.
    """
    check_writable(output, ".bwx")
    # Importing and tracing make millions of lasting objects, which the collector keeps revisiting.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    from blockwright.finishing.precision import Precision
    from blockwright.finishing.smoothing import MAX_ERROR

    precision = Precision.parse(storage, embeddings, activations, "--")
    columns = Columns(tuple(text_column or ()), (), encoding, header, delimiter, quotes)
    if data is not None:
        precision.check_takes_data("--")
        data.stat()
    elif columns != Columns():
        raise ValueError("the options that say how to read a file of texts need --data")
    if precision.has_nibbles and data is None:
        announce("int4 loses far less quality if you give it --data FILE.")
    if is_onnx := onnx_file is not None or _is_onnx(model, revision):
        from blockwright.importer.command import run_import
        from blockwright.importer.importing import ImportSettings

        sizes = dict(map(options.parse_named_size, size or ()))
        graph = onnx_file, revision, sizes, pooling_from, max_length, prompt or ()
        with stage_bar() as on_stage:
            report = run_import(
                ImportSettings(model, precision, *graph), output, data, columns, announce, on_stage
            )
    else:
        if pooling_from or size:
            raise ValueError("--pooling-from and --size are for ONNX graphs")
        with stage_bar() as on_stage:
            for package in ("torch", "transformers"):
                require(package, extra="hf", purpose="blockwright export")
            from blockwright.workflows.export import ExportSettings, run_export

            settings = ExportSettings(
                model, precision, max_length, revision, data, columns, prompt or ()
            )
            report = run_export(settings, output, announce, on_stage)
    if names := report.float_layers:
        limit = f", unless their error on the data stays above {MAX_ERROR:.0%}" if data else ""
        rule = (
            f"int8 is for layers that are dense, or pruned with --block 16x4{limit}"
            if precision.rounds_inputs
            else "bfloat16 is for linear layers, and for the dense convolutions that gain by it"
        )
        errors.print(
            f"Layers that still multiply in float32: {len(names)}, such as {names[0]!r}. {rule}.",
            soft_wrap=True,
        )
    if report.generation_obstacle:
        errors.print(
            f"The file gives logits, but cannot generate: {report.generation_obstacle}.",
            soft_wrap=True,
        )
    if _has_changed_much(report):
        needs_advice = precision.rounds_inputs and not data and not precision.has_nibbles
        advice = " Calibrating with --data FILE may help." * needs_advice
        errors.print(
            "The narrow types change some outputs a good deal. To see what that costs on your "
            "data, run blockwright evaluate --against a float32 export." + advice,
            soft_wrap=True,
        )
    if as_json:
        print_json(asdict(report) | ({"error": None} if is_onnx else {}))
        return
    lines = [f"Wrote {output}, {format_bytes(report.file_bytes)}: {report.signature}"]
    if not is_onnx:
        lines.append(
            f"In float32, the largest difference from PyTorch is {report.error:.1e} of the "
            "outputs' magnitude."
        )
    if data is not None:
        lines.append(_describe_calibration(report))
    if precision != Precision():
        lines.append(_describe_narrowing(report, "float32" if is_onnx else "PyTorch"))
    results.print("\n".join(lines), soft_wrap=True)
