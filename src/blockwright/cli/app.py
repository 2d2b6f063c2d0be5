"""The commands, and how their errors end the process."""

import os
import sys
from typing import Annotated

import typer

from blockwright import __version__
from blockwright.cli import (
    bench,
    compare,
    compile,
    demo,
    doctor,
    evaluate,
    export,
    generate,
    inspect,
    optimize,
    prune,
    report,
    run,
    selftest,
    serve,
    tune,
)
from blockwright.cli.output import errors
from blockwright.core.errors import CheckFailedError, MissingExtraError
from blockwright.core.interrupts import interrupt_on_termination

_CLOSED_PIPE = 141

app = typer.Typer(
    help="Block-sparse neural networks that are actually faster.",
    epilog="The exit status is 2 for bad input, and 1 if a check of the result fails.",
    context_settings={"help_option_names": ["--help", "-h"]},
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(optimize.optimize)
app.command()(prune.prune)
app.command()(export.export)
app.command(cls=run.RunCommand)(run.run)
app.command()(generate.generate)
app.command()(serve.serve)
app.command()(evaluate.evaluate)
app.command()(compare.compare)
app.command()(report.report)
app.command()(doctor.doctor)
app.command()(selftest.selftest)
app.command()(tune.tune)
app.command()(compile.compile)
app.add_typer(inspect.app, name="inspect")
app.add_typer(bench.app, name="bench")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"blockwright {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    pass


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror if error.filename is None else f"{error.filename}: {error.strerror}"
    return str(error) or ("out of memory" if isinstance(error, MemoryError) else repr(error))


def _run() -> None:
    try:
        with interrupt_on_termination() as received:
            app(prog_name="blockwright")
    except SystemExit as ended:
        if received:
            sys.exit(128 + received[0])
        # Typer and Rich end a closed pipe with 1, which here means that a check failed.
        if isinstance(ended.__context__, BrokenPipeError):
            raise ended.__context__ from None
        raise
    finally:
        _flush()


def _flush() -> None:
    """Left to Python's exit, a failure would be printed as an exception."""
    if sys.stdout is None:
        return
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def run_command() -> None:
    """Bad input ends in one message and exit status 2."""
    try:
        _run()
    except BrokenPipeError:
        sys.exit(_CLOSED_PIPE)
    except (CheckFailedError, ValueError, OSError, MemoryError, MissingExtraError) as error:
        errors.print(f"error: {_describe_error(error)}", soft_wrap=True)
        sys.exit(1 if isinstance(error, CheckFailedError) else 2)
