"""The options that say which Hugging Face model to load, which several commands share."""

from typing import Annotated

import typer

Revision = Annotated[
    str | None,
    typer.Option(help="The branch, tag or commit of a model on the hub.", show_default="main"),
]
