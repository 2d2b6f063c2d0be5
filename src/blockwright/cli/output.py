"""Where commands print: results to standard output, progress and errors to standard error."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, TypeVar

import typer
from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TimeElapsedColumn, track

StepResult = TypeVar("StepResult")

# Markup is off so that users' text, such as a name in brackets, prints as it is.
results = Console(markup=False, emoji=False, highlight=False)
errors = Console(markup=False, emoji=False, highlight=False, stderr=True)

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON, in base units.")]
BinaryFlag = Annotated[bool, typer.Option("--binary", help="Print bytes in GiB and GiB/s.")]


def with_progress(steps: Iterable[StepResult], total: int) -> list[StepResult]:
    # Redrawn only between steps: a refreshing thread would disturb the timings.
    bar = track(steps, "Timing", total, auto_refresh=False, console=errors, transient=True)
    return list(bar)


@contextmanager
def task_bars() -> Iterator[Callable[[str, float], None]]:
    """Yield a function that shows a task's share done. A log gets a line for each tenth."""
    tasks: dict[str, tuple[TaskID, int]] = {}
    with Progress(console=errors, auto_refresh=False, disable=not errors.is_terminal) as bars:

        def show(name: str, share: float) -> None:
            task, tenths = tasks.get(name) or (bars.add_task(escape(name), total=1), -1)
            tasks[name] = task, int(10 * share)
            bars.update(task, completed=share, refresh=errors.is_terminal)
            if not errors.is_terminal and int(10 * share) != tenths:
                errors.print(f"{name}: {share:.0%}", soft_wrap=True)

        yield show


@contextmanager
def stage_bar() -> Iterator[Callable[[str, float], None]]:
    """Yield a function that shows a job's stage and its share done. A log gets a line for each."""
    columns = SpinnerColumn(), "{task.description}", BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("Starting", total=1)

        def show(stage: str, share: float) -> None:
            is_new = bar.tasks[0].description != escape(stage)
            bar.update(task, description=escape(stage), completed=share)
            if is_new and not errors.is_terminal:
                errors.print(stage, soft_wrap=True)

        yield show


@contextmanager
def counter(noun: str) -> Iterator[Callable[[int], None]]:
    """A running count on a terminal, for work whose end is not known."""
    with Progress(
        "{task.completed:,.0f} " + noun,
        console=errors,
        transient=True,
        disable=not errors.is_terminal,
        redirect_stdout=False,
    ) as line:
        task = line.add_task(noun, total=None)
        yield lambda count: line.update(task, completed=count)


def print_wide(parts: Iterable[object]) -> None:
    """Print tables at their own width, since a figure cut short to fit would mislead."""
    wide = Console(width=200, markup=False, emoji=False, highlight=False)
    for part in parts:
        wide.print(part)


def print_lines(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(line.encode(encoding, "replace").decode(encoding))


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))
