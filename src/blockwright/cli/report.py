"""`blockwright report`"""

from pathlib import Path
from typing import Annotated

import typer

from blockwright.cli.output import BinaryFlag, errors
from blockwright.core.extras import require
from blockwright.core.files import check_writable


def report(
    paths: Annotated[
        list[Path],
        typer.Argument(
            help="Results of `bench -o`, or other tools' logs. The first is the baseline."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .html file to write.")] = Path(
        "report.html"
    ),
    plots: Annotated[Path | None, typer.Option(help="A folder for each plot as SVG, too.")] = None,
    binary: BinaryFlag = False,
) -> None:
    """Plot benchmark results on one HTML page, which needs no other file and no network."""
    for package in ("matplotlib", "jinja2"):
        require(package, extra="report", purpose="blockwright report")
    from blockwright.bench import result_files
    from blockwright.bench.report import page

    check_writable(output, ".html", ".htm")
    page.write(
        [result_files.read_one_machine(path) for path in paths], output, plots, binary=binary
    )
    errors.print(f"Wrote {output}", soft_wrap=True)
