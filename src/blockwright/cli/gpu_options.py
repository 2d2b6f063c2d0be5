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
ProgramDType = Annotated[
    str, Option(help="On a GPU, run the program in float32, bfloat16 or float16.")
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
    """Print and save a GPU benchmark's measurements as they come, in a list for each step."""
    from blockwright.bench.gpu_timing import dtype_name
    from blockwright.bench.kernels import gpu_report

    measurements: list[Any] = []
    output.show([f"{gpu_report.describe_device(like)}, {dtype_name(like.dtype)}"])
    for step in steps:
        measurements += step
        output.show(line for case in step for line in gpu_report.as_lines(case))
        output.save_so_far(gpu_report.as_findings(benchmark, like, measurements))
    findings = gpu_report.as_findings(benchmark, like, measurements)
    output.deliver(findings, gpu_report.describe_break_evens(measurements))
