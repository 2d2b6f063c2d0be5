"""`blockwright bench`"""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from blockwright.cli import bench_model, bench_suite, gpu_options
from blockwright.cli.bench_output import BenchmarkOutput, OutputFiles
from blockwright.cli.output import JsonFlag, with_progress
from blockwright.core.extras import require
from blockwright.formats import options


class _SuiteByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        from blockwright.bench.suite.catalog import CATALOG

        first, second = [*args, "", ""][:2]
        is_list = first != "suite" and (second in CATALOG or second.lower().endswith(".toml"))
        is_own = first in (*self.commands, *ctx.help_option_names) and not is_list
        # Only gemm has a --full of its own.
        is_own &= first in ("suite", "gemm") or "--full" not in args
        return super().parse_args(ctx, args if is_own else ["suite", *args])


app = typer.Typer(
    cls=_SuiteByDefault,
    help="Measure this machine, as `bench [NAMES] [OPTIONS]`: see `bench suite --help`. "
    "linear, gemm, attention or model alone runs in depth, with options of its own.",
)

app.command()(bench_suite.suite)
app.command()(bench_model.model)

Rounds = Annotated[int, typer.Option(min=1, help="Turns that each contender gets.")]


@app.command()
def linear(
    block: Annotated[
        list[str] | None,
        typer.Option(help="The block shape, as OUTPUTSxINPUTS.", show_default="32x32, 16x1"),
    ] = None,
    layer: Annotated[
        list[str] | None,
        typer.Option(
            help="The layer's size, as INPUTSxOUTPUTS.",
            show_default="4096x4096, 768x3072, 3072x768",
        ),
    ] = None,
    density: Annotated[
        list[float] | None,
        typer.Option(help="Share of blocks present.", show_default="0.1, 0.2, 0.5"),
    ] = None,
    rows: Annotated[
        list[int] | None, typer.Option(help="Rows of input.", show_default="1, 16, 64, 128, 512")
    ] = None,
    rounds: Rounds = 5,
    peers: Annotated[bool, typer.Option(help="Time other sparse libraries too.")] = True,
    overheads: Annotated[bool, typer.Option(help="Measure call, compile and memory costs.")] = True,
    device: gpu_options.Device = "cpu",
    dtype: gpu_options.DType = None,
    output: OutputFiles = None,
    as_json: JsonFlag = False,
) -> None:
    """Time the sparse linear layer against the FMA peak, dense PyTorch and other sparse libraries.

    Repeat --block, --layer, --density or --rows to give several. On a GPU the defaults are 4096
    rows of 8192x8192, in blocks of 64, 32 and 16x1, at densities of 0.1, 0.25 and 0.5.
    """
    is_cpu = device == "cpu"
    usual = ("32x32", "16x1") if is_cpu else ("64", "32", "16x1")
    blocks = [options.block(text) for text in block or usual]
    texts = layer or (("4096x4096", "768x3072", "3072x768") if is_cpu else ("8192",))
    sizes = [(ins, outs) for ins, outs in (options.sizes(t, "--layer", "768x3072") for t in texts)]
    destination = BenchmarkOutput(output, as_json)
    require("torch", extra="torch", purpose="blockwright bench linear")
    from blockwright.bench.kernels import linear, linear_report
    from blockwright.bench.kernels.overheads import measure as measure_overheads

    if not is_cpu:
        like = gpu_options.example(device, dtype)
        from blockwright.bench.kernels import gpu_benchmarks

        grid = linear.Grid(blocks, sizes, density or (0.1, 0.25, 0.5), rows or (4096,))
        steps = gpu_benchmarks.linear(grid, like.device, like.dtype, rounds)
        gpu_options.report("linear", like, steps, len(grid), destination)
        return
    gpu_options.refuse_on_cpu(dtype)
    grid = linear.Grid(blocks, sizes, density or (0.1, 0.2, 0.5), rows or (1, 16, 64, 128, 512))
    cells = with_progress(linear.measure(grid, rounds=rounds, with_peers=peers), len(grid))
    costs = measure_overheads() if overheads else None
    destination.deliver(linear_report.findings(cells, costs), linear_report.as_text(cells, costs))


@app.command()
def gemm(
    case: Annotated[
        list[str] | None,
        typer.Option(
            help="small, packed, float16, bfloat16, large or one-row.", show_default="all"
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(help="A shape of your own, as MxNxK or MxNxK:NT.", show_default="DeepBench's"),
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="All of DeepBench, not a few shapes.")
    ] = False,
    rounds: Rounds = 3,
    device: gpu_options.Device = "cpu",
    dtype: gpu_options.DType = None,
    output: OutputFiles = None,
    as_json: JsonFlag = False,
) -> None:
    """Time the dense product against PyTorch, NumPy and ONNX Runtime, with its error.

    Repeat --case or --shape to give several. A GPU has one case: few rows, against its vendor's.
    """
    given = [options.gemm_shape(text, "--shape") for text in shape or ()]
    destination = BenchmarkOutput(output, as_json)
    require("torch", extra="torch", purpose="blockwright bench gemm")
    from blockwright.bench.kernels import gemm, gemm_report

    if device != "cpu":
        like = gpu_options.example(device, dtype)
        from blockwright.bench.kernels import gpu_benchmarks

        shapes = [gemm.Shape(*sizes) for sizes in given] or gpu_benchmarks.GEMM_SHAPES
        steps = gpu_benchmarks.gemm(shapes, like.device, like.dtype, rounds)
        gpu_options.report("gemm", like, steps, len(shapes), destination)
        return
    gpu_options.refuse_on_cpu(dtype)
    jobs = gemm.plan(case or (), [gemm.Shape(*sizes) for sizes in given], full=full)
    results = with_progress(gemm.measure(jobs, rounds=rounds), len(jobs))
    destination.deliver(gemm_report.findings(results), gemm_report.as_text(results))


@app.command()
def attention(
    case: Annotated[
        list[str] | None,
        typer.Option(
            help="sparse, causal, decode, first-call, masks or growth.", show_default="all"
        ),
    ] = None,
    length: Annotated[
        int, typer.Option(min=1, help="Tokens. masks uses 8 times this, and growth 2 and 20 times.")
    ] = 4096,
    batch: Annotated[int, typer.Option(min=1, help="Sequences in a batch.")] = 1,
    heads: Annotated[int, typer.Option(min=1, help="Attention heads.")] = 8,
    head_dim: Annotated[int, typer.Option(help="Features in a head.")] = 64,
    block: Annotated[
        int | None,
        typer.Option(help="The mask's block, from 16 to 128.", show_default="64; on a GPU, 128"),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            help="float32, bfloat16 or float16.", show_default="float32; on a GPU, bfloat16"
        ),
    ] = None,
    flex: Annotated[
        bool, typer.Option(help="Compile and time FlexAttention, which needs a C++ compiler.")
    ] = True,
    rounds: Rounds = 9,
    device: gpu_options.Device = "cpu",
    output: OutputFiles = None,
    as_json: JsonFlag = False,
) -> None:
    """Time attention against FlexAttention and dense attention, and measure its other costs.

    Repeat --case to give several. A GPU has only the sparse case.
    """
    destination = BenchmarkOutput(output, as_json)
    require("torch", extra="torch", purpose="blockwright bench attention")
    from blockwright.bench.kernels import attention, attention_report

    dtype = dtype or ("float32" if device == "cpu" else "bfloat16")
    block = (64 if device == "cpu" else 128) if block is None else block
    setup = attention.Setup(batch, heads, length, head_dim, block, dtype, flex, rounds)
    cases = attention.plan(case or (() if device == "cpu" else ["sparse"]), setup)
    if device != "cpu":
        like = gpu_options.example(device, dtype)
        from blockwright.bench.kernels import gpu_benchmarks

        gpu_options.report(
            "attention", like, gpu_benchmarks.attention(setup, like.device), 2, destination
        )
        return
    found = with_progress((attention.CASES[name](setup) for name in cases), len(cases))
    results = [result for some in found for result in some]
    destination.deliver(
        attention_report.findings(setup, results), attention_report.as_text(setup, results)
    )
