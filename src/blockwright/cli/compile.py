"""`blockwright compile`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from blockwright.cli import kernel_options as shared
from blockwright.cli.output import JsonFlag, print_json


def compile(
    kind: Annotated[
        str, Argument(help="A whole program, or the kernel forward (sparse) or gemm (dense).")
    ],
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            help="For a program, a folder. For a kernel, a NAME: its function, NAME.o and NAME.h.",
        ),
    ],
    file: Annotated[Path | None, Argument(help="For a program, its .bwx file.")] = None,
    target: Annotated[
        str, Option(help="Compile for host, avx512, avx2, neon or generic.")
    ] = "host",
    dtype: Annotated[str, Option(help="Use float32, bfloat16, float16 or float64.")] = "float32",
    block: Annotated[str, Option(help=shared.BLOCK_HELP)] = "16x1",
    rows: Annotated[int, Option(min=1, help=shared.ROWS_HELP)] = 64,
    activation: shared.Activation = None,
    storage: shared.Storage = None,
    shape: Annotated[
        list[str] | None,
        Option(
            help="For a program, an input's NAME=1x128; repeat it for more. For gemm, MxNxK:OP, "
            f"where OP is NN, NT, TN or TT, and the default is {shared.DEFAULT_SHAPE}."
        ),
    ] = None,
    threads: Annotated[
        int | None,
        Option(
            min=1, max=1024, help="For a program, the most threads of a call.", show_default="all"
        ),
    ] = None,
    schedule: shared.Schedule = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a program or a kernel as an object file and a C header, which need no Python."""
    details: Any = {"activation": activation, "storage": storage, "schedule": schedule}
    if kind == "program":
        from blockwright.cpu.catalog import find_target
        from blockwright.jit.cpus import usable_cpus
        from blockwright.serving.c_library.writing import write_library

        if file is None:
            raise ValueError("name the file: blockwright compile program model.bwx --shape ...")
        if any(details.values()) or (dtype, block, rows) != ("float32", "16x1", 64):
            raise ValueError("a program takes only --shape, --target and --threads")
        cpu = find_target(target)
        paths: Any = write_library(file, shape or (), output, cpu, threads or usable_cpus())
    elif kind.endswith(".bwx"):
        raise ValueError(f"say what it is: blockwright compile program {kind} --shape ...")
    else:
        from blockwright.cpu import c_interface

        if file or threads:
            raise ValueError("a file and --threads are for compile program")
        sizes = shape[-1] if shape else shared.DEFAULT_SHAPE
        request = shared.parse_request(
            kind, target, block, sizes, dtype=dtype, rows=rows, **details
        )
        paths = c_interface.write(request, output)
    if as_json:
        print_json(dict(zip(("object", "header", "example"), map(str, paths), strict=False)))
    else:
        print(*paths, sep="\n")
