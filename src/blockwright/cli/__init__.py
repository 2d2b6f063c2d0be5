"""The `blockwright` command."""

import sys

import typer

from blockwright.cli import (
    bench,
    compare,
    compile,
    demo,
    doctor,
    export,
    inspect,
    prune,
    report,
    run,
    tune,
)
from blockwright.cli.output import errors
from blockwright.core.errors import CheckFailedError, MissingExtraError

app = typer.Typer(
    help="Block-sparse neural networks that are actually faster.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(prune.prune)
app.command()(export.export)
app.command(cls=run.RunCommand)(run.run)
app.command()(compare.compare)
app.command()(report.report)
app.command()(doctor.doctor)
app.command()(tune.tune)
app.command()(compile.compile)
app.add_typer(inspect.app, name="inspect")
app.add_typer(bench.app, name="bench")


def main() -> None:
    """Run the command. Bad input ends in one message and exit status 2."""
    try:
        app(prog_name="blockwright")
    except CheckFailedError as error:
        errors.print(f"error: {error}", soft_wrap=True)
        sys.exit(1)
    except (ValueError, OSError, MemoryError, MissingExtraError) as error:
        errors.print(f"error: {str(error) or 'out of memory'}", soft_wrap=True)
        sys.exit(2)
