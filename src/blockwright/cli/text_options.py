"""The options that say how to read a file of texts, which several commands share."""

from typing import Annotated, Any

import typer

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


def label_option(file_flag: str) -> Any:
    text = f"The column of labels in {file_flag}, or none. Repeat it for several labels."
    return typer.Option(metavar="COLUMN", help=text, show_default="detected")
