"""`blockwright compare`"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from blockwright.cli.output import BinaryFlag, JsonFlag, errors, print_json, print_lines
from blockwright.formats import options


def compare(
    paths: Annotated[
        list[Path],
        Argument(
            metavar="BASE [NEW]...",
            help="Compare these results of `bench -o`, or logs of other tools.",
        ),
    ],
    threshold: Annotated[str, Option(help="Count a smaller change than this as none.")] = "10%",
    require: Annotated[Path | None, Option(help="Check the limits in this TOML file.")] = None,
    raw: Annotated[bool, Option("--raw", help="Do not normalise by the reference kernel.")] = False,
    fail_on_missing: Annotated[
        bool,
        Option(
            "--fail-on-missing",
            help="Also exit with 1 if NEW lacks a result that BASE has, or if a machine lacks a "
            "result that most machines have.",
        ),
    ] = False,
    binary: BinaryFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Compare benchmark results, and exit with 1 on a regression or a wrong value.

    Each NEW is compared with BASE, and the files in a folder count as repeats. If the only path is
    a folder, it holds a fleet of machines, whose outliers are named. With --require, each NEW, or
    the only path, must also meet the limits.
    """
    from blockwright.bench.comparing.paths import compare_paths
    from blockwright.bench.comparing.verdicts import as_data, as_parts, describe_missing
    from blockwright.bench.report.tables import as_lines, printable

    def warn(note: str) -> None:
        errors.print(f"warning: {printable(note)}", soft_wrap=True)

    verdicts = compare_paths(
        paths,
        require,
        warn,
        threshold=options.parse_share(threshold, "--threshold"),
        normalise=not raw,
        fail_on_missing=fail_on_missing,
        binary=binary,
    )
    if as_json:
        print_json([as_data(verdict) for verdict in verdicts])
    else:
        print_lines(
            as_lines(part for verdict in verdicts for part in as_parts(verdict, binary=binary))
        )
    sys.stdout.flush()  # So that the warnings come last where both streams go to one file.
    for verdict in verdicts:
        for note in describe_missing(verdict):
            warn(note)
    raise Exit(0 if all(verdict.has_passed for verdict in verdicts) else 1)
