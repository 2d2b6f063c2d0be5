"""`blockwright compare`"""

from pathlib import Path
from typing import Annotated

import typer

from blockwright.cli.output import BinaryFlag, JsonFlag, errors, print_json, print_lines
from blockwright.formats import options


def compare(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="BASE [NEW]...",
            help="Results of `bench -o`, or other tools' logs. The files in a folder are repeats.",
        ),
    ],
    threshold: Annotated[str, typer.Option(help="A smaller change counts as none.")] = "10%",
    require: Annotated[Path | None, typer.Option(help="A TOML file of absolute limits.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Do not normalise by the reference kernel.")
    ] = False,
    binary: BinaryFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Compare benchmark results, and exit with 1 on a regression or a wrong value.

    One folder alone is a fleet, whose outliers are named. With --require, each NEW, or the only
    path, must also meet the limits.
    """
    from blockwright.bench.comparing import judging, verdicts
    from blockwright.bench.report.tables import as_lines, printable

    found = judging.judge(
        paths,
        require,
        lambda note: errors.print(f"warning: {printable(note)}", soft_wrap=True),
        threshold=options.share(threshold, "--threshold"),
        normalise=not raw,
        binary=binary,
    )
    if as_json:
        print_json([verdicts.as_data(own) for own in found])
    else:
        print_lines(as_lines(part for own in found for part in verdicts.parts(own, binary=binary)))
    raise typer.Exit(0 if all(own.has_passed for own in found) else 1)
