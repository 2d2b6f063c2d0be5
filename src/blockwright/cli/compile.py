"""`blockwright compile`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from blockwright.cli import kernel_options as shared
from blockwright.cli.output import JsonFlag, print_json


def compile(
    kind: Annotated[str, Argument(help="Write this kernel: forward (sparse) or gemm (dense).")],
    output: Annotated[
        Path,
        Option(
            "--output", "-o", help="Write NAME.o and NAME.h, for a function NAME.", metavar="NAME"
        ),
    ],
    target: Annotated[
        str, Option(help="Compile for host, avx512, avx2, neon or generic.")
    ] = "host",
    dtype: Annotated[str, Option(help="Use float32, bfloat16, float16 or float64.")] = "float32",
    block: Annotated[str, Option(help=shared.BLOCK_HELP)] = "16x1",
    rows: Annotated[int, Option(min=1, help=shared.ROWS_HELP)] = 64,
    activation: shared.Activation = None,
    storage: shared.Storage = None,
    shape: shared.Shape = shared.DEFAULT_SHAPE,
    schedule: shared.Schedule = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a kernel as an object file and a C header, which need no Python to run."""
    from blockwright.cpu import c_interface

    details: Any = {"activation": activation, "storage": storage, "schedule": schedule}
    request = shared.parse_request(kind, target, block, shape, dtype=dtype, rows=rows, **details)
    object_file, header = map(str, c_interface.write(request, output))
    if as_json:
        print_json({"object": object_file, "header": header})
    else:
        print(object_file, header, sep="\n")
