"""`blockwright report`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from blockwright.cli.output import BinaryFlag, errors
from blockwright.core.extras import require
from blockwright.core.files import check_writable

_OUTPUT = Path("report.html")


def report(
    paths: Annotated[
        list[Path],
        Argument(
            help="Show these results of `bench -o`, or logs of other tools. NAME=PATH names one."
        ),
    ],
    output: Annotated[Path, Option("--output", "-o", help="Write this .html file.")] = _OUTPUT,
    plots: Annotated[
        Path | None, Option(help="Also save each plot in this folder, as SVG.")
    ] = None,
    binary: BinaryFlag = False,
) -> None:
    """Plot benchmark results on one HTML page, which needs no other file and no network.

    Each path must hold one machine's results. Each host gets a section of its own, with the last
    figure for each of its results. A heat map and plots show the changes from the first path.
    """
    for package in ("matplotlib", "jinja2"):
        require(package, extra="report", purpose="blockwright report")
    from blockwright.bench import result_files
    from blockwright.bench.report import page
    from blockwright.bench.report.tables import printable

    check_writable(output, ".html", ".htm")
    files = result_files.read_variants(paths, one_machine=True)
    for file in files:
        for note in result_files.describe_mixed_hosts(file):
            errors.print(f"warning: {printable(note)}", soft_wrap=True)
    page.write(files, output, plots, binary=binary)
    errors.print(f"Wrote {output}", soft_wrap=True)
