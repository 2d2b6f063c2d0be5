"""`blockwright compare`"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from blockwright.cli.output import BinaryFlag, JsonFlag, errors, print_json, print_lines
from blockwright.core import extras
from blockwright.core.files import check_writable, refuse_to_replace, write_bytes
from blockwright.formats import options


def _write_requirements(paths: list[Path], output: Path, threshold: float) -> None:
    from blockwright.bench import result_files
    from blockwright.bench.comparing import baselines
    from blockwright.bench.comparing.settings import label_variants
    from blockwright.bench.report.tables import printable

    check_writable(output, ".toml")
    paths = [result_files.split_name(path)[1] for path in paths]
    for path in paths:
        refuse_to_replace(path, output)
    machines = label_variants([one for path in paths for one in result_files.read_machines(path)])
    text, summary = baselines.format_requirements(machines, threshold)
    write_bytes(output, text.encode())
    errors.print(f"Wrote {output}. {printable(summary)}", soft_wrap=True)


def compare(
    paths: Annotated[
        list[Path],
        Argument(
            metavar="BASE [NEW]...",
            help="Compare these results of `bench -o`, or other tools' logs. NAME=PATH names one.",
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
    output: Annotated[
        list[Path] | None,
        Option("--output", "-o", help="Also write a .md, .csv or .html file. Repeat it for more."),
    ] = None,
    write_requirements: Annotated[
        Path | None,
        Option(help="Compare nothing, but write a .toml file for --require from these results."),
    ] = None,
    binary: BinaryFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Compare results of `bench`, and exit with 1 on a regression or a wrong value.

    Each NEW is compared with BASE, and the files in a folder count as repeats. If the only path is
    a folder, it holds a fleet of machines, whose outliers are named. With --require, each NEW, or
    the only path, must also meet the limits.
    """
    from blockwright.bench.comparing import verdict_files
    from blockwright.bench.comparing.paths import compare_paths
    from blockwright.bench.comparing.verdicts import as_data, as_parts, describe_unjudged
    from blockwright.bench.report.tables import as_lines, printable
    from blockwright.bench.result_files import split_name

    def warn(note: str) -> None:
        errors.print(f"warning: {printable(note)}", soft_wrap=True)

    share = options.parse_share(threshold, "--threshold")
    if write_requirements:
        if require or output or as_json:
            raise ValueError("--write-requirements takes none of --require, --output and --json")
        _write_requirements(paths, write_requirements, share)
        return
    for path in output or ():
        check_writable(path, *verdict_files.SUFFIXES)
        for source in paths:
            refuse_to_replace(split_name(source)[1], path)
        if path.suffix.lower() != ".md" and len(paths) < 2:
            raise ValueError(
                f"{path} needs a BASE and a NEW; a fleet's verdict can be .md or --json"
            )
        for package in ("matplotlib", "jinja2") * (path.suffix.lower() == ".html"):
            extras.require(package, extra="report", purpose="a page of comparisons")
    verdicts = compare_paths(
        paths,
        require,
        warn,
        threshold=share,
        normalise=not raw,
        fail_on_missing=fail_on_missing,
        binary=binary,
    )
    for path in output or ():
        verdict_files.write(verdicts, path, binary=binary)
    if as_json:
        print_json([as_data(verdict) for verdict in verdicts])
    else:
        print_lines(
            as_lines(part for verdict in verdicts for part in as_parts(verdict, binary=binary))
        )
    sys.stdout.flush()  # So that the warnings come last where both streams go to one file.
    for verdict in verdicts:
        for note in describe_unjudged(verdict):
            warn(note)
    raise Exit(0 if all(verdict.has_passed for verdict in verdicts) else 1)
