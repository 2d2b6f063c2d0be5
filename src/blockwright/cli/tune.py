"""`blockwright tune`"""

from itertools import chain
from typing import Annotated

from typer import Exit, Option

from blockwright.cli import gpu_options
from blockwright.cli.output import JsonFlag, print_json, print_wide, with_progress
from blockwright.formats import options
from blockwright.weights.table import describe_storages


def tune(
    gemm: Annotated[
        list[str] | None, Option(help="Tune a dense product of MxNxK or MxNxK:NT.")
    ] = None,
    linear: Annotated[
        list[str] | None, Option(help="Tune a sparse layer of ROWSxINxOUT, and its gradients.")
    ] = None,
    packed: Annotated[
        list[str] | None, Option(help="Tune a dense PackedLinear of ROWSxINxOUT.")
    ] = None,
    block: Annotated[str, Option(help="Give --linear blocks of OUTPUTSxINPUTS.")] = "16x1",
    density: Annotated[float, Option(help="Keep this share of the blocks of --linear.")] = 0.2,
    dtype: Annotated[
        str | None,
        Option(
            help="Use this dtype for --gemm and --linear.", show_default=gpu_options.DEFAULT_DTYPES
        ),
    ] = None,
    storage: Annotated[
        str, Option(help=f"Store the weights of --packed as {describe_storages()}.")
    ] = "float32",
    threads: Annotated[
        int | None, Option(min=1, max=1024, help="Tune for this many threads.", show_default="all")
    ] = None,
    rounds: Annotated[int, Option(min=1, help="Time each candidate in this many turns.")] = 5,
    device: gpu_options.Device = "cpu",
    as_json: JsonFlag = False,
) -> None:
    """Time variants of the kernels on this machine, check their results, and store the fastest.

    Repeat --gemm, --linear or --packed to give several. With none of them, it repeats the search
    for the whole machine and then tunes BERT-sized layers, or on a GPU the products of
    `bench gemm`. The exit status is 1 if a variant's result is wrong.
    """
    from blockwright.bench.kernels import tuning
    from blockwright.tuning import background
    from blockwright.tuning.kinds import KINDS

    gemms = [options.parse_gemm_shape(text, "--gemm") for text in gemm or ()]
    linears = [options.parse_sizes(text, "--linear", "16x768x3072") for text in linear or ()]
    if device == "cpu":
        cases = tuning.make_cases(
            gemms,
            linears,
            [options.parse_sizes(text, "--packed", "16x768x3072") for text in packed or ()],
            block=options.parse_block(block),
            density=density,
            dtype=dtype or "float32",
            storage=storage,
            threads=threads,
        )
        steps, count = tuning.tune(cases, rounds), len(cases)
        if gemm or linear or packed:
            background.finish()
        else:
            steps, count = chain(tuning.tune_machine(), steps), len(KINDS) + count
    else:
        if packed:
            raise ValueError("--packed is only for the CPU")
        like = gpu_options.require_gpu(device, dtype)
        from blockwright.bench.kernels import gpu_tuning

        steps, count = gpu_tuning.tune(
            gemms, linears, options.parse_block(block), density, like, rounds
        )
    winners = with_progress(steps, count)
    if as_json:
        print_json(winners)
    else:
        print_wide(tuning.as_tables(winners))
    if any(winner["wrong_candidates"] for winner in winners):
        raise Exit(1)
