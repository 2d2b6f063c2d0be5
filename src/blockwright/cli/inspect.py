"""`blockwright inspect`"""

from typing import Annotated

import typer

from blockwright.cli import kernel_options as shared
from blockwright.cli.output import JsonFlag, errors, print_json

app = typer.Typer(help="Look inside a kernel.", no_args_is_help=True)


@app.command()
def kernel(
    kind: Annotated[
        str, typer.Argument(help="forward, input-grad, sampled, gemm, attention or attention-grad.")
    ],
    target: shared.Target = "host",
    dtype: shared.DType = "float32",
    block: shared.Block = "16x1",
    rows: shared.Rows = 64,
    gated: Annotated[bool, typer.Option("--gated", help="Sparse kernels: with gates.")] = False,
    activation: shared.Activation = None,
    storage: shared.Storage = None,
    shape: shared.Shape = shared.DEFAULT_SHAPE,
    head_size: Annotated[int, typer.Option(help="Attention: the head size.")] = 64,
    schedule: shared.Schedule = None,
    show: Annotated[str, typer.Option(help="summary, schedule, ir or assembly.")] = "summary",
    as_json: JsonFlag = False,
) -> None:
    """Show a kernel's inner loop, schedule, IR or assembly, for any target.

    The exit status is 1 if its tile exceeds the registers. --json holds all four views.
    """
    from blockwright.bench.inspection import inspect

    if show not in ("summary", "schedule", "ir", "assembly"):
        raise ValueError(f"--show takes summary, schedule, ir or assembly, got {show!r}")
    found = inspect(
        shared.request(
            kind,
            target,
            block,
            shape,
            dtype=dtype,
            rows=rows,
            gated=gated,
            activation=activation,
            storage=storage,
            schedule=schedule,
            head_size=head_size,
        )
    )
    views = {"schedule": found.schedule, "ir": found.ir, "assembly": found.assembly}
    if as_json:
        print_json(found.summary | views)
    else:
        print(views.get(show, "\n".join(found.lines())).rstrip())
    if not found.fits:
        errors.print("error: the tile exceeds the registers")
        raise typer.Exit(1)
