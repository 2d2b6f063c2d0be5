"""Where commands print: results to standard output, progress and errors to standard error."""

import json
from typing import Annotated

import typer
from rich.console import Console

# Markup is off so that users' text, such as a name in brackets, prints as it is.
results = Console(markup=False, emoji=False, highlight=False)
errors = Console(markup=False, emoji=False, highlight=False, stderr=True)

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON, in base units.")]


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))
