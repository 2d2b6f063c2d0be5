"""The options that say how to read a file of texts, which several commands share."""

from typing import Annotated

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
