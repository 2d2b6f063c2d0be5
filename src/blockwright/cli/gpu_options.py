"""What the commands share for `--device cuda`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from blockwright.cli.bench_output import BenchmarkOutput
from blockwright.cli.output import with_progress
from blockwright.core.extras import require

if TYPE_CHECKING:
    from torch import Tensor

Device = Annotated[str, typer.Option(help="cpu, or a GPU such as cuda or cuda:1.")]
DType = Annotated[
    str | None,
    typer.Option(help="On a GPU: bfloat16, float16 or float32.", show_default="bfloat16"),
]


def example(device: str, dtype: str | None) -> "Tensor":
    """An empty tensor of this device and dtype, once both are known to be usable."""
    torch = require("torch", extra="gpu", purpose=f"--device {device}")
    from blockwright.bench import gpu_timing

    if dtype not in (None, "bfloat16", "float16", "float32"):
        raise ValueError(f"--dtype must be bfloat16, float16 or float32 on a GPU, got {dtype!r}")
    real = getattr(torch, dtype or "bfloat16")
    empty: Tensor = torch.empty(0, device=gpu_timing.require_device(device), dtype=real)
    return empty


def refuse_on_cpu(dtype: str | None) -> None:
    if dtype is not None:
        raise ValueError("--dtype applies only with a GPU's --device")


def report(
    benchmark: str, like: "Tensor", steps: Iterable[Any], count: int, destination: BenchmarkOutput
) -> None:
    from blockwright.bench.kernels import gpu_report
    from blockwright.gpu.common.launch import gpu_of

    results = [own for step in with_progress(steps, count) for own in step]
    tables = gpu_report.as_text(gpu_of(like), str(like.dtype).removeprefix("torch."), results)
    destination.deliver(gpu_report.findings(benchmark, like, results), tables)
