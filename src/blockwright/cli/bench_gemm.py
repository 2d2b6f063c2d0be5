"""`blockwright bench gemm`"""

from typing import Annotated

from typer import Option

from blockwright.cli import gpu_options
from blockwright.cli.bench_output import BenchmarkOutput, OutputFiles, Rounds
from blockwright.cli.output import JsonFlag, with_progress
from blockwright.core.extras import require
from blockwright.formats import options


def gemm(
    case: Annotated[
        list[str] | None,
        Option(
            help="Run this case: small, packed, float16, bfloat16, large or one-row.",
            show_default="all",
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        Option(
            help="Time this MxNxK or MxNxK:NT, where T marks a transposed operand.",
            show_default="DeepBench's",
        ),
    ] = None,
    full: Annotated[bool, Option("--full", help="Time all of DeepBench's shapes.")] = False,
    rounds: Rounds = 3,
    device: gpu_options.Device = "cpu",
    dtype: gpu_options.GpuDType = None,
    output: OutputFiles = None,
    as_json: JsonFlag = False,
) -> None:
    """Time the dense product against PyTorch, NumPy and ONNX Runtime, and show its error.

    Repeat --case or --shape to give several. A GPU has one case, which times products with few
    rows against the vendor's library.
    """
    sizes = [options.parse_gemm_shape(text, "--shape") for text in shape or ()]
    destination = BenchmarkOutput(output, as_json)
    require("torch", extra="torch", purpose="blockwright bench gemm")
    from blockwright.bench.kernels import gemm

    shapes = list(map(gemm.GemmShape._make, sizes))
    if device != "cpu":
        like = gpu_options.require_gpu(device, dtype)
        from blockwright.bench.kernels import gpu_benchmarks

        shapes = shapes or gpu_benchmarks.DEFAULT_GEMM_SHAPES
        steps = gpu_benchmarks.measure_gemm(shapes, like, rounds)
        gpu_options.deliver("gemm", like, steps, destination)
        return
    gpu_options.refuse_on_cpu(dtype)
    cases = gemm.choose_cases(case or (), shapes, full=full)
    measurements = with_progress(gemm.measure(cases, rounds), len(cases))
    results = (result for measurement in measurements for result in measurement.as_results())
    destination.deliver(results, gemm.as_tables(measurements))
