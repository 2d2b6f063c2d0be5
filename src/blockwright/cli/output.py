"""Where commands print: results to standard output, progress and errors to standard error."""

import json
from collections.abc import Iterable
from typing import Annotated, TypeVar

import typer
from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")

# Markup is off so that users' text, such as a name in brackets, prints as it is.
results = Console(markup=False, emoji=False, highlight=False)
errors = Console(markup=False, emoji=False, highlight=False, stderr=True)

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON, in base units.")]


def with_progress(items: Iterable[Item], total: int) -> list[Item]:
    # Redrawn only between items: a refreshing thread would disturb the timings.
    bar = track(items, "Timing", total, auto_refresh=False, console=errors, transient=True)
    return list(bar)


def print_wide(parts: Iterable[object]) -> None:
    """Print tables at their own width, since a figure cut short to fit would mislead."""
    wide = Console(width=200, markup=False, emoji=False, highlight=False)
    for part in parts:
        wide.print(part)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))
