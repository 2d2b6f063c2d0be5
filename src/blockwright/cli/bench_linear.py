"""`blockwright bench linear`"""

from typing import Annotated

from typer import Option

from blockwright.cli import gpu_options
from blockwright.cli.bench_output import BenchmarkOutput, OutputFiles, Rounds
from blockwright.cli.output import JsonFlag, with_progress
from blockwright.core.extras import require
from blockwright.formats import options


def linear(
    block: Annotated[
        list[str] | None,
        Option(help="Time this block shape, given as OUTPUTSxINPUTS.", show_default="32x32, 16x1"),
    ] = None,
    layer: Annotated[
        list[str] | None,
        Option(
            help="Time a layer of this size, given as INPUTSxOUTPUTS.",
            show_default="4096x4096, 768x3072, 3072x768",
        ),
    ] = None,
    density: Annotated[
        list[float] | None,
        Option(
            help="Keep this share of the blocks, above 0 and up to 1.", show_default="0.1, 0.2, 0.5"
        ),
    ] = None,
    rows: Annotated[
        list[int] | None,
        Option(help="Give the layer this many rows of input.", show_default="1, 16, 64, 128, 512"),
    ] = None,
    rounds: Rounds = 5,
    peers: Annotated[bool, Option(help="On the CPU, time other sparse libraries too.")] = True,
    overheads: Annotated[
        bool, Option(help="On the CPU, also measure the costs of calling, compiling and memory.")
    ] = True,
    device: gpu_options.Device = "cpu",
    dtype: gpu_options.GpuDType = None,
    output: OutputFiles = None,
    as_json: JsonFlag = False,
) -> None:
    """Time the sparse linear layer against the FMA peak, dense PyTorch and other sparse libraries.

    Repeat --block, --layer, --density or --rows to give several; every combination is timed. On a
    GPU the defaults are 4096 rows of 8192x8192, in blocks of 64, 32 and 16x1, at densities of 0.1,
    0.25 and 0.5.
    """
    is_cpu = device == "cpu"
    block = block or (["32x32", "16x1"] if is_cpu else ["64", "32", "16x1"])
    layer = layer or (["4096x4096", "768x3072", "3072x768"] if is_cpu else ["8192"])
    blocks = [options.parse_block(text) for text in block]
    sizes = [
        (ins, outs) for ins, outs in (options.parse_sizes(t, "--layer", "768x3072") for t in layer)
    ]
    destination = BenchmarkOutput(output, as_json)
    require("torch", extra="torch", purpose="blockwright bench linear")
    from blockwright.bench.kernels import linear, linear_report
    from blockwright.bench.kernels.overheads import measure as measure_overheads

    if not is_cpu:
        like = gpu_options.require_gpu(device, dtype)
        from blockwright.bench.kernels import gpu_benchmarks

        grid = linear.LinearGrid(blocks, sizes, density or (0.1, 0.25, 0.5), rows or (4096,))
        steps = gpu_benchmarks.measure_linear(grid, like, rounds)
        gpu_options.deliver("linear", like, steps, destination)
        return
    gpu_options.refuse_on_cpu(dtype)
    grid = linear.LinearGrid(
        blocks, sizes, density or (0.1, 0.2, 0.5), rows or (1, 16, 64, 128, 512)
    )
    cases = with_progress(linear.measure(grid, rounds=rounds, with_peers=peers), len(grid))
    costs = measure_overheads() if overheads else None
    destination.deliver(
        linear_report.as_findings(cases, costs), linear_report.as_tables(cases, costs)
    )
