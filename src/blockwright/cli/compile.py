"""`blockwright compile`"""

from pathlib import Path
from typing import Annotated

import typer

from blockwright.cli import kernel_options as shared
from blockwright.cli.output import JsonFlag, print_json


def compile(
    kind: Annotated[str, typer.Argument(help="forward (sparse) or gemm (dense).")],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="Write NAME.o and NAME.h, for a function NAME.", metavar="NAME"
        ),
    ],
    target: shared.Target = "host",
    dtype: shared.DType = "float32",
    block: shared.Block = "16x1",
    rows: shared.Rows = 64,
    activation: shared.Activation = None,
    storage: shared.Storage = None,
    shape: shared.Shape = shared.DEFAULT_SHAPE,
    schedule: shared.Schedule = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a kernel as an object file and a C header, which need no Python to run."""
    from blockwright.cpu import c_interface

    request = shared.request(
        kind,
        target,
        block,
        shape,
        dtype=dtype,
        rows=rows,
        activation=activation,
        storage=storage,
        schedule=schedule,
    )
    object_file, header = map(str, c_interface.write(request, output))
    if as_json:
        print_json({"object": object_file, "header": header})
    else:
        print(object_file, header, sep="\n")
