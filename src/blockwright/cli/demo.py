"""`blockwright demo`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from blockwright.cli.output import JsonFlag, errors, print_json, results
from blockwright.core.extras import require
from blockwright.core.files import check_writable

DEFAULT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def demo(
    model: Annotated[
        str, typer.Option(help="A text model's name on the Hugging Face hub, or its folder.")
    ] = DEFAULT_MODEL,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Keep the exported .bwx file here.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Prune half of a pretrained model, measure it, export it and run that without PyTorch."""
    if output is not None:
        check_writable(output, ".bwx")
    for package in ("torch", "transformers"):
        require(package, extra="hf", purpose="blockwright demo")
    from blockwright.workflows.demo import run_demo

    result = run_demo(model, output, progress=errors.print)
    if as_json:
        print_json(asdict(result))
    else:
        results.print(result)
