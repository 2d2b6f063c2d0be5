"""`blockwright bench model`"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from blockwright.bench.models import TEXT_ACTIVATIONS, TEXT_MODELS
from blockwright.cli import gpu_options
from blockwright.cli.bench_output import BenchmarkOutput, OutputFiles, Rounds
from blockwright.cli.output import JsonFlag, task_bars, with_progress
from blockwright.cli.text_options import (
    Delimiter,
    Encoding,
    Header,
    Quotes,
    TextColumns,
    announce,
    label_option,
)
from blockwright.core.extras import require
from blockwright.core.files import refuse_to_replace
from blockwright.formats.texts import Columns

if TYPE_CHECKING:
    from blockwright.bench.models.text_pipeline import TextPipeline
    from blockwright.bench.models.texts_report import Figures
    from blockwright.bench.results import Result

_LONG_TEXT_TOKENS = 512


def _load_pipeline(name: str) -> "TextPipeline":
    """Here, because the benchmarks may not import the workflows."""
    from blockwright.bench.models.text_pipeline import TextPipeline
    from blockwright.nn.hf.loading import ModelLoader
    from blockwright.workflows.export import export_text_model
    from blockwright.workflows.text_model import load_text_model, make_text_model

    loader = ModelLoader(name)
    loaded = load_text_model(loader)
    task, setup = loaded.task, loaded.sentence_setup
    if not (task.pools_tokens or task.has_score) or not loaded.tokenizer.is_fast:
        raise ValueError(
            f"model {name!r} must be a classifier, a reranker or an embedder, with a fast tokenizer"
        )
    if loaded.has_pooling_mask and loaded.prompt:
        raise ValueError(f"model {name!r} pools without its prompt, which the peers cannot do")
    loaded = replace(loaded, max_tokens=loaded.length_limit)
    with suppress(ValueError):  # A model with fewer positions keeps its own limit.
        loaded = make_text_model(loader, loaded.module, task, setup, _LONG_TEXT_TOKENS)
    return TextPipeline(
        (loader.folder.resolve() if loader.folder else Path(name)).name,
        task,
        loaded.module,
        loaded.head if task.pools_tokens else None,
        loaded.tokenizer,
        loaded.prompt,
        loaded.max_tokens,
        lambda body, path, types: export_text_model(replace(loaded, module=body), path, types),
    )


def _measure_texts(
    folder: Path, names: Sequence[str], activations: Sequence[str], rounds: int, kept: Path | None
) -> "Figures":
    from blockwright.bench.models import openvino_peer, text_samples, texts

    samples = text_samples.TextSamples(folder)
    for package in ("openvino", "nncf"):
        openvino_peer.import_without_telemetry(package)
    steps = texts.measure(map(_load_pipeline, names), samples, activations, rounds, kept)
    return [figure for step in with_progress(steps, len(names)) for figure in step]


def model(
    file: Annotated[Path | None, typer.Argument(help="A .bwx program of your own.")] = None,
    data: Annotated[Path | None, typer.Option(help="Its input, as `run` takes it.")] = None,
    batch_size: Annotated[
        list[int] | None, typer.Option(min=1, help="Records in a request.", show_default="1, 8, 32")
    ] = None,
    threads: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Threads for your program.", show_default="1, all"),
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0, help="How long to time each batch size and thread count.")
    ] = 2.0,
    device: gpu_options.Device = "cpu",
    dtype: gpu_options.ProgramDType = "float32",
    text_column: TextColumns = None,
    label_column: Annotated[list[str] | None, label_option("--data")] = None,
    encoding: Encoding = None,
    header: Header = None,
    delimiter: Delimiter = None,
    quotes: Quotes = None,
    case: Annotated[
        list[str] | None,
        typer.Option(
            help="Without FILE: eager, distilbert, resnet, dispatch, start, memory or texts.",
            show_default="all but texts",
        ),
    ] = None,
    datasets: Annotated[
        Path | None, typer.Option(help="For the texts case: a folder with sst2/ and scifact/.")
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            help="For the texts case: a name on the Hugging Face hub, or a folder.",
            show_default="DistilBERT, MiniLM-L6, e5-small and a MiniLM reranker",
        ),
    ] = None,
    activations: Annotated[
        list[str] | None,
        typer.Option(
            help=f"For the texts case: {', '.join(TEXT_ACTIVATIONS)}.", show_default="all"
        ),
    ] = None,
    peer_files: Annotated[
        Path | None,
        typer.Option(help="For the texts case: a folder to keep the peers' converted models in."),
    ] = None,
    rounds: Rounds = 5,
    requests: Annotated[
        int, typer.Option(min=10, help="How many requests the memory case makes.")
    ] = 10_000,
    output: OutputFiles = None,
    as_json: JsonFlag = False,
) -> None:
    """Time exported models against ONNX Runtime, or measure your own FILE on your --data.

    --case texts times trained models, which it downloads, on real texts against OpenVINO too.
    Repeat --case, --model, --activations, --batch-size or --threads to give several.
    """
    destination = BenchmarkOutput(output, as_json)
    names = tuple(text_column or ()), tuple(label_column or ())
    columns = Columns(*names, encoding, header, delimiter, quotes)
    if (file is None) != (data is None):
        raise ValueError("give both a FILE and --data, or neither")
    if ("texts" in (case or ())) != (datasets is not None):
        raise ValueError("give both --case texts and --datasets, or neither")
    if datasets is None and (models or activations or peer_files):
        raise ValueError("--model, --activations and --peer-files apply only to --case texts")
    if unknown := set(activations or ()) - set(TEXT_ACTIVATIONS):
        known = ", ".join(TEXT_ACTIVATIONS)
        raise ValueError(f"--activations must be one of {known}, got {min(unknown)!r}")
    if file is not None and data is not None:
        from blockwright.bench.models import user_program, user_program_report
        from blockwright.runtime import load

        if case:
            raise ValueError("--case applies only without a FILE")
        refuse_to_replace(data, *output or ())
        if threads and device != "cpu":
            raise ValueError("--threads applies only on the CPU")
        program = load(file, device=device, dtype=dtype)
        with task_bars() as progress:
            grid = batch_size or (1, 8, 32), threads or ()
            figures = user_program.measure(
                program, data, columns, *grid, seconds, progress, announce
            )
        tables = user_program_report.as_tables(*figures)
        destination.deliver(user_program_report.as_results(*figures, program.device, dtype), tables)
        return
    if batch_size or threads or (device, dtype) != ("cpu", "float32"):
        raise ValueError(
            "--batch-size, --threads, --device and --dtype apply only to a FILE of your own"
        )
    if columns != Columns():
        raise ValueError(
            "--text-column, --label-column, --encoding, --header, --delimiter and --quotes apply "
            "only to --data"
        )
    for package in ("torch", "transformers"):
        require(package, extra="hf", purpose="blockwright bench model")
    # Before ONNX Runtime is imported, since this turns its telemetry off.
    from blockwright.bench.models import builtin, texts_report

    for package in ("onnx", "onnxruntime"):
        require(package, extra="peers", purpose="blockwright bench model")
    cases = [name for name in case or () if name != "texts"]
    cases = list(builtin.choose_cases(cases)) if cases or datasets is None else []
    results: list[Result] = []
    parts: list[object] = []
    if datasets is not None:
        types = [name for name in TEXT_ACTIVATIONS if not activations or name in activations]
        text_figures = _measure_texts(datasets, models or TEXT_MODELS, types, rounds, peer_files)
        results += texts_report.as_results(text_figures)
        parts += texts_report.as_tables(text_figures)
    if cases:
        steps = with_progress(builtin.measure(cases, rounds, requests), len(cases))
        measurements = [measurement for step in steps for measurement in step]
        results += builtin.as_results(measurements)
        parts += builtin.as_tables(measurements)
    destination.deliver(results, parts)
