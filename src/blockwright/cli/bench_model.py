"""`blockwright bench model`"""

from pathlib import Path
from typing import Annotated

import typer

from blockwright.cli import gpu_options
from blockwright.cli.bench_output import BenchmarkOutput, OutputFiles, Rounds
from blockwright.cli.output import JsonFlag, task_bars, with_progress
from blockwright.cli.text_options import (
    Delimiter,
    Encoding,
    Header,
    Quotes,
    TextColumns,
    announce,
    label_option,
)
from blockwright.core.extras import require
from blockwright.core.files import refuse_to_replace
from blockwright.formats.texts import Columns


def model(
    file: Annotated[Path | None, typer.Argument(help="A .bwx program of your own.")] = None,
    data: Annotated[Path | None, typer.Option(help="Its input, as `run` takes it.")] = None,
    batch_size: Annotated[
        list[int] | None, typer.Option(min=1, help="Records in a request.", show_default="1, 8, 32")
    ] = None,
    threads: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Threads for your program.", show_default="1, all"),
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0, help="How long to time each batch size and thread count.")
    ] = 2.0,
    device: gpu_options.Device = "cpu",
    dtype: gpu_options.ProgramDType = "float32",
    text_column: TextColumns = None,
    label_column: Annotated[list[str] | None, label_option("--data")] = None,
    encoding: Encoding = None,
    header: Header = None,
    delimiter: Delimiter = None,
    quotes: Quotes = None,
    case: Annotated[
        list[str] | None,
        typer.Option(
            help="Without FILE: eager, distilbert, resnet, dispatch, start or memory.",
            show_default="all",
        ),
    ] = None,
    rounds: Rounds = 5,
    requests: Annotated[
        int, typer.Option(min=10, help="How many requests the memory case makes.")
    ] = 10_000,
    output: OutputFiles = None,
    as_json: JsonFlag = False,
) -> None:
    """Time exported models against ONNX Runtime, or measure your own FILE on your --data.

    Repeat --case, --batch-size or --threads to give several.
    """
    destination = BenchmarkOutput(output, as_json)
    names = tuple(text_column or ()), tuple(label_column or ())
    columns = Columns(*names, encoding, header, delimiter, quotes)
    if (file is None) != (data is None):
        raise ValueError("give both a FILE and --data, or neither")
    if file is not None and data is not None:
        from blockwright.bench.models import user_program, user_program_report
        from blockwright.runtime import load

        if case:
            raise ValueError("--case applies only without a FILE")
        refuse_to_replace(data, *output or ())
        if threads and device != "cpu":
            raise ValueError("--threads applies only on the CPU")
        program = load(file, device=device, dtype=dtype)
        with task_bars() as progress:
            grid = batch_size or (1, 8, 32), threads or ()
            figures = user_program.measure(
                program, data, columns, *grid, seconds, progress, announce
            )
        tables = user_program_report.as_tables(*figures)
        destination.deliver(user_program_report.as_results(*figures, program.device, dtype), tables)
        return
    if batch_size or threads or (device, dtype) != ("cpu", "float32"):
        raise ValueError(
            "--batch-size, --threads, --device and --dtype apply only to a FILE of your own"
        )
    if columns != Columns():
        raise ValueError(
            "--text-column, --label-column, --encoding, --header, --delimiter and --quotes apply "
            "only to --data"
        )
    needed = {"torch": "hf", "transformers": "hf", "onnx": "peers", "onnxruntime": "peers"}
    for package, extra in needed.items():
        require(package, extra=extra, purpose="blockwright bench model")
    from blockwright.bench.models import builtin

    cases = builtin.choose_cases(case or ())
    steps = with_progress(builtin.measure(cases, rounds, requests), len(cases))
    measurements = [measurement for step in steps for measurement in step]
    destination.deliver(builtin.as_results(measurements), builtin.as_tables(measurements))
