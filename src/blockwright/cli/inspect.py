"""`blockwright inspect`"""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from blockwright.cli import kernel_options as shared
from blockwright.cli.output import JsonFlag, errors, print_json, print_wide


class _FileByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_file = args and args[0] not in (*self.commands, *ctx.help_option_names)
        return super().parse_args(ctx, ["file", *args] if is_file else args)


app = typer.Typer(
    cls=_FileByDefault,
    help="Look inside a program, as `inspect FILE`, or inside a kernel.",
    no_args_is_help=True,
)


@app.command()
def file(
    path: Annotated[Path, typer.Argument(help="A .bwx program.")],
    text: Annotated[bool, typer.Option("--text", help="Print the program's text form.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Verify a program, and show its inputs, outputs, layers, sparsity and sizes."""
    from blockwright.program import summary
    from blockwright.runtime import load

    if text:
        print(load(path).disassemble()[0], end="")
    elif as_json:
        print_json(summary.summary(path))
    else:
        print_wide(summary.as_text(summary.summary(path)))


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
