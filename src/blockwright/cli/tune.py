"""`blockwright tune`"""

from typing import Annotated

import typer

from blockwright.cli import options
from blockwright.cli.output import JsonFlag, print_json, print_wide, with_progress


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
    block: Annotated[str, typer.Option(help="The blocks of --linear.")] = "16x1",
    density: Annotated[float, typer.Option(help="The density of --linear.")] = 0.2,
    dtype: Annotated[str, typer.Option(help="The dtype of --gemm and --linear.")] = "float32",
    storage: Annotated[str, typer.Option(help="The storage of --packed.")] = "float32",
    threads: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Threads to tune for.", show_default="all")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each candidate gets.")] = 5,
    as_json: JsonFlag = False,
) -> None:
    """Time variants of the kernels on this CPU, check their results, and store the fastest.

    Repeat --gemm, --linear or --packed to give several. By default, tune BERT-sized layers.
    """
    from blockwright.bench import tuning

    cases = tuning.cases(
        [options.gemm_shape(text, "--gemm") for text in gemm or ()],
        [options.sizes(text, "--linear", "16x768x3072") for text in linear or ()],
        [options.sizes(text, "--packed", "16x768x3072") for text in packed or ()],
        block=options.block(block),
        density=density,
        dtype=dtype,
        storage=storage,
        threads=threads,
    )
    results = with_progress(tuning.tune(cases, rounds), len(cases))
    if as_json:
        print_json(results)
    else:
        print_wide(tuning.as_text(results))
    if any(result["wrong_candidates"] for result in results):
        raise typer.Exit(1)
