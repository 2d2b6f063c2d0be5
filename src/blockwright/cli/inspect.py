"""`blockwright inspect`"""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from blockwright.cli import kernel_options as shared
from blockwright.cli.output import JsonFlag, errors, print_json, print_wide
from blockwright.core.extras import require
from blockwright.formats import options
from blockwright.gpu.tiles import KNOWN_GPUS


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
    file: Annotated[Path, typer.Argument(help="A .bwx program.")],
    disassemble: Annotated[
        bool, typer.Option("--disassemble", help="Print the program's text form.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Verify a program, and show its inputs, outputs, layers, sparsity and sizes."""
    from blockwright.program import summary
    from blockwright.runtime import load

    if disassemble and as_json:
        raise ValueError("give --disassemble or --json, and not both")
    if disassemble:
        print(load(file).disassemble()[0], end="")
    elif as_json:
        print_json(summary.summarise_file(file))
    else:
        print_wide(summary.as_text(summary.summarise_file(file)))


@app.command()
def kernel(
    kind: Annotated[
        str, typer.Argument(help="forward, input-grad, sampled, gemm, attention or attention-grad.")
    ],
    target: shared.AnyTarget = "host",
    dtype: Annotated[
        str | None,
        typer.Option(
            help="float32, bfloat16, float16 or float64; on a GPU, tfloat32 too.",
            show_default="float32; on a GPU, bfloat16",
        ),
    ] = None,
    block: Annotated[
        str | None,
        typer.Option(
            help="Sparse kernels: the block shape, as OUTPUTSxINPUTS.",
            show_default="16x1; on a GPU, 64x64",
        ),
    ] = None,
    rows: Annotated[
        int | None,
        typer.Option(
            min=1, help="A typical batch, to pick the tile.", show_default="64; on a GPU, 4096"
        ),
    ] = None,
    gated: Annotated[bool, typer.Option("--gated", help="Sparse kernels: with gates.")] = False,
    activation: shared.Activation = None,
    storage: shared.Storage = None,
    shape: shared.Shape = shared.DEFAULT_SHAPE,
    head_dim: Annotated[int, typer.Option(help="Attention: the head size.")] = 64,
    schedule: shared.Schedule = None,
    show: Annotated[str, typer.Option(help="summary, schedule, ir or assembly.")] = "summary",
    as_json: JsonFlag = False,
) -> None:
    """Show a kernel's inner loop, schedule, IR or assembly, for any target.

    The exit status is 1 if its tile exceeds the registers, or a GPU's shared memory.
    --json holds all four views.
    """
    from blockwright.bench.kernels.inspection import inspect

    if show not in ("summary", "schedule", "ir", "assembly"):
        raise ValueError(f"--show takes summary, schedule, ir or assembly, got {show!r}")
    found: Any
    if target.startswith(("sm_", "gfx")):
        if target not in KNOWN_GPUS or storage or schedule:
            raise ValueError(
                f"a GPU must be one of {', '.join(KNOWN_GPUS)}, "
                "and takes no --storage or --schedule"
            )
        for package in ("torch", "triton"):
            require(package, extra="gpu", purpose="inspecting a GPU kernel")
        from blockwright.bench.kernels import gpu_inspection

        sizes = (
            options.block(block or "64"),
            rows or 4096,
            options.gemm_shape(shape, "--shape"),
            head_dim,
        )
        wanted = gpu_inspection.GpuKernelRequest(
            kind, KNOWN_GPUS[target], dtype or "bfloat16", *sizes, gated, activation
        )
        found, limit = gpu_inspection.inspect_gpu_kernel(wanted), "shared memory"
    else:
        given = {
            "dtype": dtype or "float32",
            "rows": rows or 64,
            "head_dim": head_dim,
            "gated": gated,
        }
        own = {"activation": activation, "storage": storage, "schedule": schedule}
        found, limit = (
            inspect(shared.request(kind, target, block or "16x1", shape, **given, **own)),
            "registers",
        )
    if as_json:
        print_json(found.summary | found.views)
    else:
        print(found.views.get(show, "\n".join(found.lines())).rstrip())
    if not found.fits:
        errors.print(f"error: the tile exceeds the {limit}")
        raise typer.Exit(1)
