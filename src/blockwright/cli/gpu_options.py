"""What the commands share for `--device cuda`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from blockwright.cli.bench_output import BenchmarkOutput
from blockwright.core.extras import require

if TYPE_CHECKING:
    from torch import Tensor

Device = Annotated[str, Option(help="Run on cpu, or on a GPU such as cuda or cuda:1.")]
GpuDType = Annotated[
    str | None, Option(help="On a GPU, use bfloat16, float16 or float32.", show_default="bfloat16")
]

DEFAULT_DTYPES = "float32; on a GPU, bfloat16"


def require_gpu(device: str, dtype: str | None) -> "Tensor":
    """An empty tensor of this device and dtype, once both are known to be usable."""
    require("torch", extra="gpu", purpose=f"--device {device}")
    from blockwright.bench import gpu_timing

    return gpu_timing.empty_on_gpu(device, dtype)


def refuse_on_cpu(dtype: str | None) -> None:
    if dtype is not None:
        raise ValueError("--dtype applies only with a GPU's --device")


def deliver(benchmark: str, like: "Tensor", steps: Iterable[Any], output: BenchmarkOutput) -> None:
    """Print and save the measurements of a GPU benchmark, which come in a list for each step."""
    from blockwright.bench.kernels import gpu_report
    from blockwright.gpu.common.launch import gpu_of

    measurements = [measurement for step in steps for measurement in step]
    tables = gpu_report.as_tables(gpu_of(like), like, measurements)
    output.deliver(gpu_report.as_findings(benchmark, like, measurements), tables)
