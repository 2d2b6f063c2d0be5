"""`blockwright optimize`"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from blockwright.cli.model_options import MaxLength, Prompts, Revision
from blockwright.cli.output import JsonFlag, print_json, print_lines, stage_bar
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
from blockwright.core.files import check_writable
from blockwright.formats import options
from blockwright.formats.texts import Columns


@contextmanager
def _explain_how_to_resume(output: Path) -> Iterator[None]:
    from blockwright.workflows.optimizing.work_folder import work_folder_of

    try:
        yield
    except KeyboardInterrupt:
        if work_folder_of(output).exists():
            announce(f"Interrupted. {output} is the best file so far. Repeat the command to go on.")
        raise


def optimize(
    model: Annotated[
        str, typer.Argument(help="A model's name on the Hugging Face hub, or its folder.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .bwx file to write.")],
    data: Annotated[
        list[Path] | None,
        typer.Option(
            help="Typical input, in a form that evaluate takes. It needs no labels. "
            "Repeat it for further files that only train."
        ),
    ] = None,
    evaluation: Annotated[
        Path | None,
        typer.Option("--eval", help="Data to report on.", show_default="some of --data"),
    ] = None,
    max_drop: Annotated[
        str, typer.Option(help="The most quality to lose. 1% is one point of accuracy.")
    ] = "1%",
    duration: Annotated[
        str, typer.Option("--time", help="The whole wall time, such as 5m or 2h.")
    ] = "30m",
    report: Annotated[
        Path | None, typer.Option(help="Also plot the candidates on this HTML page.")
    ] = None,
    keep: Annotated[
        Path | None, typer.Option(help="Also save the PyTorch model in this new folder.")
    ] = None,
    cascade: Annotated[
        bool,
        typer.Option(help="Let a small model defer doubtful items, or queries, to a larger one."),
    ] = True,
    text_column: TextColumns = None,
    label_column: Annotated[list[str] | None, label_option("--data and --eval")] = None,
    encoding: Encoding = None,
    header: Header = None,
    delimiter: Delimiter = None,
    quotes: Quotes = None,
    split: Annotated[
        str | None, typer.Option(help="Which judgements of --eval's folder.", show_default="test")
    ] = None,
    candidates: Annotated[
        int, typer.Option(min=1, help="How many of BM25's documents a reranker orders in --eval.")
    ] = 100,
    max_length: MaxLength = None,
    prompt: Prompts = None,
    device: Annotated[
        str | None,
        typer.Option(
            help="Where pruning and training run. Measuring is on the CPU.",
            show_default="a GPU if there is one",
        ),
    ] = None,
    revision: Revision = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the fastest file of a Hugging Face model that stays within a quality budget.

    The file is valid after about two minutes, and then only improves. Ctrl-C keeps the best so far,
    and the same command resumes. The exit status is 1 if the result is surely over the budget.
    """
    began = time.monotonic()
    drop = options.parse_share(max_drop, "--max-drop")
    seconds = options.parse_duration(duration, "--time")
    names = tuple(text_column or ()), tuple(label_column or ())
    columns = Columns(*names, encoding, header, delimiter, quotes)
    from blockwright.workflows.optimizing.settings import OptimizeSettings

    rest = evaluation, keep, columns, split, candidates, max_length, prompt or (), revision, device
    settings = OptimizeSettings(model, data or (), output, drop, seconds, *rest, cascade)
    settings.check()
    if report is not None:
        check_writable(report, ".html", ".htm")
        require("matplotlib", extra="report", purpose="--report")
    with _explain_how_to_resume(output), stage_bar() as progress:
        for package in ("torch", "transformers"):
            require(package, extra="hf", purpose="blockwright optimize")
        from blockwright.workflows.optimizing.job import run_optimize

        result = run_optimize(settings, began, progress, announce)
    print_json(result.to_dict()) if as_json else print_lines(str(result).splitlines())
    if report is not None:
        result.save_html(report)
        announce(f"Wrote {report}")
    if result.quality and result.quality.interval[0] > result.max_drop:
        raise typer.Exit(1)
