"""The commands, and how their errors end the process."""

import os
import sys
import warnings
from typing import Annotated, Any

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
    epilog="`blockwright COMMAND --help` ends with an example. "
    "The exit status is 2 for bad input, and 1 if a check of the result fails.",
    context_settings={"help_option_names": ["--help", "-h"]},
    add_completion=False,
    rich_markup_mode="markdown",  # which joins a docstring's lines
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
_MAKE, _RUN, _MEASURE, _LOOK = "Make a file", "Run it", "Measure", "Check and tune this machine"


def _place(job: str, example: str) -> dict[str, Any]:
    return {"rich_help_panel": job, "epilog": f"Example: blockwright {example}"}


app.command(**_place(_MAKE, "optimize MODEL --data texts.csv -o model.bwx"))(optimize.optimize)
app.command(**_place(_MAKE, "export MODEL --activations int8 -o model.bwx"))(export.export)
app.command(**_place(_MAKE, "prune MODEL --data texts.csv --sparsity 0.8 -o pruned"))(prune.prune)
app.command(**_place(_MAKE, "demo -o model.bwx"))(demo.demo)
app.command(**_place(_RUN, "run model.bwx texts.csv -o results.jsonl"), cls=run.RunCommand)(run.run)
app.command(**_place(_RUN, 'generate chat.bwx --prompt "Hello"'))(generate.generate)
app.command(**_place(_RUN, "serve embedder.bwx chat.bwx"))(serve.serve)
app.command(**_place(_RUN, "compile program model.bwx --shape 1x128 -o library"))(compile.compile)
app.command(**_place(_MEASURE, "evaluate model.bwx --data labelled.csv"))(evaluate.evaluate)
app.add_typer(bench.app, name="bench", **_place(_MEASURE, "bench -o today.json"))
app.command(**_place(_MEASURE, "compare before.json today.json"))(compare.compare)
app.command(**_place(_MEASURE, "report today.json -o report.html"))(report.report)
app.add_typer(inspect.app, name="inspect", **_place(_MEASURE, "inspect model.bwx"))
app.command(**_place(_LOOK, "doctor"))(doctor.doctor)
app.command(**_place(_LOOK, "selftest --device cuda"))(selftest.selftest)
app.command(**_place(_LOOK, "tune"))(tune.tune)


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
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        _run()
    except BrokenPipeError:
        sys.exit(_CLOSED_PIPE)
    except (CheckFailedError, ValueError, OSError, MemoryError, MissingExtraError) as error:
        errors.print(f"error: {_describe_error(error)}", soft_wrap=True)
        sys.exit(1 if isinstance(error, CheckFailedError) else 2)
