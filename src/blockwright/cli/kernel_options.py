"""The options that describe a kernel, which `inspect kernel` and `compile` share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from blockwright.formats import options
from blockwright.weights.table import describe_storages

if TYPE_CHECKING:
    from blockwright.cpu.catalog import KernelRequest

Activation = Annotated[
    str | None, Option(help="For forward, fuse relu, gelu, gelu_tanh, fast_gelu or silu.")
]
Storage = Annotated[
    str | None,
    Option(help=f"For forward, store the weights as {describe_storages(exclude='float32')}."),
]
Shape = Annotated[
    str, Option(help="For gemm, suit this MxNxK:OP. OP is NN, NT, TN or TT, and T is transposed.")
]
Schedule = Annotated[Path | None, Option(help="Edit the tile and schedule with this TOML file.")]

BLOCK_HELP = "For a sparse kernel, use this block shape, given as OUTPUTSxINPUTS."
ROWS_HELP = "Choose the tile that suits this many rows of input. It does not apply to gemm."
DEFAULT_SHAPE = "64x4096x4096:NT"


def parse_request(kernel: str, target: str, block: str, shape: str, **rest: Any) -> "KernelRequest":
    from blockwright.cpu.catalog import KernelRequest, find_target

    cpu, sides = find_target(target), options.parse_block(block)
    return KernelRequest(
        kernel, cpu, block=sides, shape=options.parse_gemm_shape(shape, "--shape"), **rest
    )
