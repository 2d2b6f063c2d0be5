"""The options that say which model to load and how to prompt it, which several commands share."""

from typing import Annotated

import typer

Revision = Annotated[
    str | None,
    typer.Option(help="The branch, tag or commit of a model on the hub.", show_default="main"),
]
Prompts = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[NAME=]TEXT",
        help="A prompt to put before each text, or one by name, as in 'query=query: '.",
    ),
]
MaxLength = Annotated[
    int | None,
    typer.Option(min=1, help="The most tokens in a text.", show_default="the model's limit"),
]
