"""`blockwright inspect`"""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer
from typer.core import TyperGroup

from blockwright.cli import kernel_options as shared
from blockwright.cli.gpu_options import DEFAULT_DTYPES
from blockwright.cli.output import JsonFlag, errors, print_json, print_lines, print_wide
from blockwright.core.errors import FormatError
from blockwright.core.extras import require
from blockwright.formats import options
from blockwright.gpu.common.tiles import KNOWN_GPUS

_GPU_NAMES = ", ".join(KNOWN_GPUS)


class _FileByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_file = args and args[0] not in (*self.commands, *ctx.help_option_names)
        return super().parse_args(ctx, ["file", *args] if is_file else args)


app = Typer(
    cls=_FileByDefault,
    help="Look inside a program or a file of tensors, as `inspect FILE`, or inside a kernel.",
    no_args_is_help=True,
)


def _show_data_file(file: Path, file_format: str, *, as_json: bool) -> None:
    from blockwright.bench.report.tables import ReportTable, as_lines
    from blockwright.formats import contents

    try:
        summary = (contents.summarise_btf if file_format == "btf" else contents.summarise_tfrecord)(
            file
        )
    except FormatError as error:
        raise FormatError(f"{file}: {error}") from None
    if as_json:
        print_json(summary)
        return
    if file_format == "btf":
        rows = [{"tensor": number, **row} for number, row in enumerate(summary["tensors"], 1)]
        title = f"Tensors: {len(rows):,}"
    else:
        rows, title = summary["features"], f"Records: {summary['records']:,}"
        title += f", of which {summary['not_examples']:,} are not tf.Examples" * bool(
            summary["not_examples"]
        )
    cells = [list(map(str, row.values())) for row in rows]
    print_lines(as_lines([ReportTable(title, list(rows[0]), cells, (0, 1)) if rows else title]))


@app.command()
def file(
    file: Annotated[Path, Argument(help="Inspect this .bwx program, .btf file or TFRecord.")],
    disassemble: Annotated[
        bool, Option("--disassemble", help="Print the program's text form.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Verify a program, and show its inputs, outputs, layers, sparsity and sizes.

    Of a BTF file it lists the tensors, and of a TFRecord the features.
    """
    from blockwright.program import summary
    from blockwright.runtime import load
    from blockwright.tasks.files.inputs import format_of

    if disassemble and as_json:
        raise ValueError("give --disassemble or --json, and not both")
    is_shard = re.fullmatch(r"[^.]*-\d+-of-\d+", file.name)  # as TensorFlow names a TFRecord's
    file_format = "tfrecord" if is_shard else format_of(file)
    if file_format in ("btf", "tfrecord") and not disassemble:
        _show_data_file(file, file_format, as_json=as_json)
    elif disassemble:
        print(load(file).disassemble()[0], end="")
    elif as_json:
        print_json(summary.summarise_file(file))
    else:
        print_wide(summary.render_summary(summary.summarise_file(file)))


@app.command()
def kernel(
    kind: Annotated[
        str, Argument(help="Show forward, input-grad, sampled, gemm, attention or attention-grad.")
    ],
    target: Annotated[
        str,
        Option(help=f"Compile for host, avx512, avx2, neon or generic, or a GPU: {_GPU_NAMES}."),
    ] = "host",
    dtype: Annotated[
        str | None,
        Option(
            help="Use float32, bfloat16, float16 or float64. A GPU also has tfloat32.",
            show_default=DEFAULT_DTYPES,
        ),
    ] = None,
    block: Annotated[
        str | None, Option(help=shared.BLOCK_HELP, show_default="16x1; on a GPU, 64x64")
    ] = None,
    rows: Annotated[
        int | None, Option(min=1, help=shared.ROWS_HELP, show_default="64; on a GPU, 4096")
    ] = None,
    gated: Annotated[bool, Option("--gated", help="Give a sparse kernel gates.")] = False,
    activation: shared.Activation = None,
    storage: shared.Storage = None,
    shape: shared.Shape = shared.DEFAULT_SHAPE,
    head_dim: Annotated[int, Option(help="For attention, use this head size.")] = 64,
    schedule: shared.Schedule = None,
    show: Annotated[str, Option(help="Print the summary, schedule, ir or assembly.")] = "summary",
    as_json: JsonFlag = False,
) -> None:
    """Show a kernel's inner loop, schedule, IR or assembly, for any target.

    The exit status is 1 if its tile exceeds the registers, or a GPU's shared memory.
    With --json, all four views are printed.
    """
    from blockwright.bench.kernels.inspection import inspect_cpu_kernel

    if show not in ("summary", "schedule", "ir", "assembly"):
        raise ValueError(f"--show takes summary, schedule, ir or assembly, got {show!r}")
    details: Any = {"head_dim": head_dim, "gated": gated, "activation": activation}
    if target.startswith(("sm_", "gfx")):
        if target not in KNOWN_GPUS or storage or schedule:
            raise ValueError(
                f"a GPU must be one of {_GPU_NAMES}, and takes no --storage or --schedule"
            )
        for package in ("torch", "triton"):
            require(package, extra="gpu", purpose="inspecting a GPU kernel")
        from blockwright.bench.kernels.gpu_inspection import GpuKernelRequest, inspect_gpu_kernel

        sizes = (
            options.parse_block(block or "64"),
            rows or 4096,
            options.parse_gemm_shape(shape, "--shape"),
        )
        request = GpuKernelRequest(kind, KNOWN_GPUS[target], dtype or "bfloat16", *sizes, **details)
        inspection = inspect_gpu_kernel(request)
    else:
        details |= {"dtype": dtype or "float32", "rows": rows or 64}
        details |= {"storage": storage, "schedule": schedule}
        inspection = inspect_cpu_kernel(
            shared.parse_request(kind, target, block or "16x1", shape, **details)
        )
    if as_json:
        print_json(inspection.summary | inspection.listings)
    else:
        print(inspection.listings.get(show, "\n".join(inspection.summary_lines)).rstrip())
    if inspection.exceeded:
        errors.print(f"error: the tile exceeds the {inspection.exceeded}")
        raise Exit(1)
