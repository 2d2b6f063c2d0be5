"""`blockwright tune`"""

from typing import Annotated

import typer

from blockwright.cli import gpu_options
from blockwright.cli.output import JsonFlag, print_json, print_wide, with_progress
from blockwright.formats import options


def tune(
    gemm: Annotated[
        list[str] | None, typer.Option(help="A dense product, as MxNxK or MxNxK:NT.")
    ] = None,
    linear: Annotated[
        list[str] | None, typer.Option(help="A sparse layer and its gradients, as ROWSxINxOUT.")
    ] = None,
    packed: Annotated[
        list[str] | None, typer.Option(help="A dense PackedLinear, as ROWSxINxOUT.")
    ] = None,
    block: Annotated[
        str, typer.Option(help="The block shape of --linear, as OUTPUTSxINPUTS.")
    ] = "16x1",
    density: Annotated[float, typer.Option(help="The share of blocks present in --linear.")] = 0.2,
    dtype: Annotated[
        str | None,
        typer.Option(
            help="The dtype of --gemm and --linear.", show_default="float32; on a GPU, bfloat16"
        ),
    ] = None,
    storage: Annotated[
        str,
        typer.Option(help="Store the weights of --packed as float32, float16, bfloat16 or int8."),
    ] = "float32",
    threads: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Threads to tune for.", show_default="all")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each candidate gets.")] = 5,
    device: gpu_options.Device = "cpu",
    as_json: JsonFlag = False,
) -> None:
    """Time variants of the kernels on this machine, check their results, and store the fastest.

    Repeat --gemm, --linear or --packed to give several. By default, tune BERT-sized layers; on
    a GPU, the products of `bench gemm`. The exit status is 1 if a variant's result is wrong.
    """
    from blockwright.bench.kernels import tuning

    gemms = [options.gemm_shape(text, "--gemm") for text in gemm or ()]
    linears = [options.sizes(text, "--linear", "16x768x3072") for text in linear or ()]
    if device == "cpu":
        cases = tuning.make_cases(
            gemms,
            linears,
            [options.sizes(text, "--packed", "16x768x3072") for text in packed or ()],
            block=options.block(block),
            density=density,
            dtype=dtype or "float32",
            storage=storage,
            threads=threads,
        )
        results = with_progress(tuning.tune(cases, rounds), len(cases))
    else:
        if packed:
            raise ValueError("--packed is only for the CPU")
        like = gpu_options.example(device, dtype)
        from blockwright.bench.kernels import gpu_benchmarks, gpu_tuning
        from blockwright.bench.kernels.gemm import Shape

        shapes = [Shape(*own) for own in gemms] if gemms or linears else gpu_benchmarks.GEMM_SHAPES
        steps = gpu_tuning.tune(shapes, linears, options.block(block), density, like, rounds)
        results = with_progress(steps, len(shapes) + 3 * len(linears))
    if as_json:
        print_json(results)
    else:
        print_wide(tuning.as_text(results))
    if any(result["wrong_candidates"] for result in results):
        raise typer.Exit(1)
