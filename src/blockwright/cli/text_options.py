"""The options that say how to read a file of texts, which several commands share."""

from typing import Annotated, Any

import typer

from blockwright.cli.output import errors

TextColumns = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN",
        help="The column of text, by name or by number from 1. Repeat it for pairs.",
        show_default="detected",
    ),
]
Encoding = Annotated[
    str | None,
    typer.Option(
        help="The encoding of text files, such as cp1252.", show_default="UTF-8, 16 or 32"
    ),
]
Header = Annotated[
    bool | None,
    typer.Option(
        "--header/--no-header",
        help="Whether a table's first row names its columns.",
        show_default="detected",
    ),
]
Delimiter = Annotated[
    str | None,
    typer.Option(
        metavar="CHARACTER",
        help="What separates a table's cells: a character, tab, or none for a single column.",
        show_default="detected",
    ),
]
Quotes = Annotated[
    bool | None,
    typer.Option(
        "--quotes/--no-quotes",
        help="Whether quotation marks enclose a table's cells, or are part of the text.",
        show_default="detected",
    ),
]


def label_option(file_flag: str) -> Any:
    text = f"The column of labels in {file_flag}, or none. Repeat it for several labels."
    return typer.Option(metavar="COLUMN", help=text, show_default="detected")


def announce(line: str) -> None:
    """Say how a file was read."""
    errors.print(line, soft_wrap=True)
