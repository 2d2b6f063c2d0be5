"""`blockwright prune`"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from blockwright.cli.model_options import Revision
from blockwright.cli.output import JsonFlag, errors, print_json, print_wide, task_bars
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
from blockwright.formats import options
from blockwright.formats.texts import Columns


@contextmanager
def _explain_how_to_resume(output: Path | None) -> Iterator[None]:
    from blockwright.nn.hf.loading import is_unfinished

    try:
        yield
    except KeyboardInterrupt:
        if output is not None and is_unfinished(output):
            errors.print("Interrupted. Repeat the command to resume it.")
        raise


def prune(
    model: Annotated[
        str, typer.Argument(help="A model's name on the Hugging Face hub, or its folder.")
    ],
    data: Annotated[
        Path | None,
        typer.Option(help="Typical input, in a form that evaluate takes. It needs no labels."),
    ] = None,
    sparsity: Annotated[
        str, typer.Option(help="The share of the layers' weights to remove: 0.8 or 80%.")
    ] = "0.5",
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A new folder, or an interrupted run's, to resume it."),
    ] = None,
    block: Annotated[
        str | None,
        typer.Option(
            help="The block shape, as OUTPUTSxINPUTS.", show_default="16x1; with a GPU, 64x64"
        ),
    ] = None,
    structured: Annotated[
        bool,
        typer.Option("--structured", help="Remove whole heads and neurons, in place of blocks."),
    ] = False,
    recover: Annotated[
        str | None, typer.Option(help="Then train for this long, such as 90s, 30m or 2h.")
    ] = None,
    evaluation: Annotated[
        Path | None,
        typer.Option("--eval", help="Data to measure quality on.", show_default="some of --data"),
    ] = None,
    max_drop: Annotated[
        str | None,
        typer.Option(help="Stop short of --sparsity rather than lose more than this, such as 1%."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only predict the speed-up. It needs no data.")
    ] = False,
    text_column: TextColumns = None,
    label_column: Annotated[list[str] | None, label_option("--eval")] = None,
    encoding: Encoding = None,
    header: Header = None,
    delimiter: Delimiter = None,
    quotes: Quotes = None,
    max_length: Annotated[
        int | None, typer.Option(min=1, help="The most tokens in a text.", show_default="128")
    ] = None,
    calibration_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="How many tokens of --data the one-shot step uses.",
            show_default="12000; with --structured, 64000",
        ),
    ] = None,
    device: Annotated[
        str, typer.Option(help="Where pruning and training run. Measuring is on the CPU.")
    ] = "cpu",
    revision: Revision = None,
    as_json: JsonFlag = False,
) -> None:
    """Prune a Hugging Face model of texts or of pictures, and measure it.

    Run the same command again to resume it. Under torchrun, the ranks share the work.
    The exit status is 1 if nothing meets --max-drop.
    """
    if structured and (block or dry_run):
        raise ValueError("--structured goes with neither --block nor --dry-run")
    calibration_tokens = calibration_tokens or (64_000 if structured else 12_000)
    if block is None and device.startswith("cuda") and not structured:
        block = "64x64"
        announce(
            "Using blocks of 64x64, for a GPU. For a model that a CPU will run, give --block 16x1"
        )
    block = "16x1" if block is None else block
    share, shape = options.parse_share(sparsity, "--sparsity"), options.parse_block(block)
    seconds = 0.0 if recover is None else options.parse_duration(recover, "--recover")
    drop = None if max_drop is None else options.parse_share(max_drop, "--max-drop")
    names = tuple(text_column or ()), tuple(label_column or ())
    columns = Columns(*names, encoding, header, delimiter, quotes)
    if not dry_run and (data is None or output is None):
        raise ValueError("--data FILE and -o FOLDER are both needed, except with --dry-run")
    for package in ("torch", "transformers"):
        require(package, extra="hf", purpose="blockwright prune")
    from blockwright.nn.hf.loading import ModelLoader
    from blockwright.tasks.datasets import DataOptions
    from blockwright.workflows import prune_report
    from blockwright.workflows.dry_run import predict_speed
    from blockwright.workflows.prunable import PrunableModel
    from blockwright.workflows.prune import PruneSettings, run_prune

    with _explain_how_to_resume(output), task_bars() as progress:
        if dry_run:
            source, reading = (
                PrunableModel(ModelLoader(model, revision)),
                DataOptions(columns, False),
            )
            dataset = source.read_dataset(data, reading) if data else None
            if dataset:
                announce(dataset.summary)
            predictions = predict_speed(source, dataset, max_length, shape, share, progress)
            result: dict[str, Any] | None = {"predictions": predictions}
            text = prune_report.predictions_as_text(predictions)
        else:
            assert data is not None and output is not None  # noqa: PT018
            rest = calibration_tokens, seconds, evaluation, drop, max_length, columns, device
            settings = PruneSettings(model, data, share, shape, *rest, revision, structured)
            if (result := run_prune(settings, output, progress, announce)) is None:
                return  # only the first rank reports
            text = prune_report.as_text(result)
    print_json(result) if as_json else print_wide(text)
