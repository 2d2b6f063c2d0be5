"""The options that describe a kernel, which `inspect kernel` and `compile` share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from blockwright.formats import options

if TYPE_CHECKING:
    from blockwright.cpu.catalog import KernelRequest

Target = Annotated[str, typer.Option(help="host, avx512, avx2, neon or generic.")]
AnyTarget = Annotated[
    str,
    typer.Option(help="host, avx512, avx2, neon, generic, sm_80, sm_89, sm_90, sm_100 or gfx942."),
]
DType = Annotated[str, typer.Option(help="float32, bfloat16, float16 or float64.")]
Block = Annotated[str, typer.Option(help="Sparse kernels: the block shape, as OUTPUTSxINPUTS.")]
Rows = Annotated[
    int, typer.Option(min=1, help="Sparse kernels: a typical batch, to pick the tile.")
]
Activation = Annotated[
    str | None, typer.Option(help="forward: fuse relu, gelu, gelu_tanh, fast_gelu or silu.")
]
Storage = Annotated[
    str | None, typer.Option(help="forward: store weights as float16, bfloat16 or int8.")
]
Shape = Annotated[
    str,
    typer.Option(help="gemm: a typical MxNxK:OP, where OP is NN, NT, TN or TT (T: transposed)."),
]
Schedule = Annotated[
    Path | None, typer.Option(help="A TOML file that edits the tile and schedule.")
]

DEFAULT_SHAPE = "64x4096x4096:NT"


def request(kind: str, target: str, block: str, shape: str, **rest: object) -> "KernelRequest":
    from blockwright.cpu import catalog

    return catalog.KernelRequest(
        kind,
        catalog.find_target(target),
        block=options.block(block),
        shape=options.gemm_shape(shape, "--shape"),
        **rest,  # type: ignore[arg-type]
    )
