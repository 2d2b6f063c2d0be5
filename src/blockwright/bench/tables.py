"""The look of the benchmarks' tables."""

from rich import box
from rich.table import Table


def table(title: str, *headings: str) -> Table:
    made = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)
    for heading in headings:
        made.add_column(heading, justify="right", no_wrap=True)
    return made
