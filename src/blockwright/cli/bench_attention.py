"""`blockwright bench attention`"""

from typing import Annotated

from typer import Option

from blockwright.cli import gpu_options
from blockwright.cli.bench_output import BenchmarkOutput, OutputFiles, Rounds
from blockwright.cli.output import JsonFlag, with_progress
from blockwright.core.extras import require


def attention(
    case: Annotated[
        list[str] | None,
        Option(
            help="Run this case: sparse, causal, decode, first-call, masks or growth.",
            show_default="all",
        ),
    ] = None,
    length: Annotated[int, Option(min=1, help="Give each sequence this many tokens.")] = 4096,
    batch: Annotated[int, Option(min=1, help="Put this many sequences in a batch.")] = 1,
    heads: Annotated[int, Option(min=1, help="Use this many attention heads.")] = 8,
    head_dim: Annotated[int, Option(help="Give each head this many features, up to 256.")] = 64,
    block: Annotated[
        int | None,
        Option(
            help="Use mask blocks of this side, from 16 to 128.", show_default="64; on a GPU, 128"
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        Option(help="Use float32, bfloat16 or float16.", show_default=gpu_options.DEFAULT_DTYPES),
    ] = None,
    flex: Annotated[
        bool, Option(help="Compile and time FlexAttention, which needs a C++ compiler.")
    ] = True,
    rounds: Rounds = 9,
    device: gpu_options.Device = "cpu",
    output: OutputFiles = None,
    as_json: JsonFlag = False,
) -> None:
    """Time attention against FlexAttention and dense attention, and measure its other costs.

    Repeat --case to give several. The masks case uses 8 times --length, and the growth case 2 and
    20 times. A GPU has only the sparse case.
    """
    destination, is_cpu = BenchmarkOutput(output, as_json), device == "cpu"
    require("torch", extra="torch", purpose="blockwright bench attention")
    from blockwright.bench.kernels import attention

    dtype = dtype or ("float32" if is_cpu else "bfloat16")
    block = (64 if is_cpu else 128) if block is None else block
    setup = attention.AttentionSetup(batch, heads, length, head_dim, block, dtype, flex, rounds)
    cases = attention.choose_cases(case or (() if is_cpu else ["sparse"]), setup)
    if not is_cpu:
        like = gpu_options.require_gpu(device, dtype)
        from blockwright.bench.kernels import gpu_benchmarks

        passes = gpu_benchmarks.measure_attention(setup, like.device)
        gpu_options.deliver("attention", like, passes, destination)
        return
    steps = with_progress(attention.measure(cases, setup), len(cases))
    measurements = [measurement for step in steps for measurement in step]
    findings = attention.as_findings(setup, measurements)
    destination.deliver(findings, attention.as_tables(setup, measurements))
