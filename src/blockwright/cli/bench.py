"""`blockwright bench`"""

from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from blockwright.cli.output import JsonFlag, errors, print_json
from blockwright.core.extras import require

app = typer.Typer(help="Measure the kernels on this machine.", no_args_is_help=True)


def _pair(text: str, option: str) -> tuple[int, int]:
    sides = text.lower().split("x")
    if len(sides) > 2 or not all(side.isdecimal() and int(side) for side in sides):
        raise ValueError(f"{option} takes a size such as 32 or 16x1, got {text!r}")
    return int(sides[0]), int(sides[-1])


@app.command()
def linear(
    block: Annotated[list[str], typer.Option(help="Block shape, as ROWSxCOLS.")] = [  # noqa: B006
        "32x32",
        "16x1",
    ],
    size: Annotated[list[str], typer.Option(help="Layer size, as INxOUT.")] = [  # noqa: B006
        "4096x4096",
        "768x3072",
        "3072x768",
    ],
    density: Annotated[list[float], typer.Option(help="Share of blocks present.")] = [  # noqa: B006
        0.1,
        0.2,
        0.5,
    ],
    rows: Annotated[list[int], typer.Option(help="Rows of input.")] = [1, 16, 64, 128, 512],  # noqa: B006
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each contender gets.")] = 5,
    peers: Annotated[bool, typer.Option(help="Time other sparse libraries too.")] = True,
    overheads: Annotated[bool, typer.Option(help="Measure call, compile and memory costs.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Time the sparse linear layer against the FMA peak, dense PyTorch and other sparse libraries.

    Repeat --block, --size, --density or --rows to give several.
    """
    blocks, sizes = [_pair(b, "--block") for b in block], [_pair(s, "--size") for s in size]
    require("torch", extra="torch", purpose="blockwright bench linear")
    from blockwright.bench import linear, linear_report
    from blockwright.bench.overheads import measure as measure_overheads

    grid = linear.Grid(blocks, sizes, density, rows)
    measured = linear.measure(grid, rounds=rounds, with_peers=peers)
    # Redrawn only between cells: a refreshing thread would disturb the timings.
    progress = track(
        measured, "Timing", len(grid), auto_refresh=False, console=errors, transient=True
    )
    try:
        cells = list(progress)
    except linear.WrongResultError as error:
        errors.print(f"error: {error}")
        raise typer.Exit(1) from None
    costs = measure_overheads() if overheads else None
    if as_json:
        print_json(linear_report.as_data(cells, costs))
        return
    # At its own width, since a figure cut short to fit the terminal would mislead.
    wide = Console(width=140, markup=False, highlight=False)
    for part in linear_report.as_text(cells, costs):
        wide.print(part)
