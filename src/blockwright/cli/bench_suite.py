"""`blockwright bench`, with no subcommand"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from blockwright.cli.bench_output import BenchmarkOutput, OutputFiles
from blockwright.cli.output import BinaryFlag, JsonFlag, errors, print_lines
from blockwright.formats import options

if TYPE_CHECKING:
    from blockwright.bench.job import BenchmarkJob

_INTERRUPTED = 130


def suite(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            help="compute, memory, latency, transfer, gemm, linear, attention, model, conv, "
            "lstm, adamw, sustained, collectives, disk, llm, or a TOML file.",
            show_default="all but conv, lstm and adamw",
        ),
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="More sizes, for longer.")] = False,
    device: Annotated[
        list[str] | None,
        typer.Option(help="cpu, cuda or cuda:N. Repeat for more.", show_default="all"),
    ] = None,
    path: Annotated[Path | None, typer.Option(help="A folder on the disk to measure.")] = None,
    model: Annotated[
        str | None, typer.Option(help="For llm: a hub name or a folder.", show_default="random")
    ] = None,
    timeout: Annotated[
        str, typer.Option(help="Stop a benchmark that is silent this long, such as 90s or 1h.")
    ] = "10m",
    output: OutputFiles = None,
    binary: BinaryFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure this machine, and our kernels on it. `blockwright bench` alone does this."""
    from blockwright.bench.report import result_tables
    from blockwright.bench.report.tables import as_lines
    from blockwright.bench.suite import plan, runner

    if not (patience := options.duration(timeout, "--timeout")):
        raise ValueError(f"--timeout must be above zero, got {timeout!r}")
    choice = plan.choose(names or (), full=full, flags={"path": path and str(path), "model": model})
    is_first = not plan.launched_rank()
    destination = BenchmarkOutput(output if is_first else None, as_json and is_first)

    def show_progress(job: "BenchmarkJob", done: int, total: int) -> None:
        if is_first:
            errors.print(f"[{done + 1}/{total}] {job.name} on {job.device}")

    run, is_interrupted = runner.run(choice, device or (), patience, show_progress)
    try:
        # Stopped before anything had finished, it must not replace an earlier run's file.
        if run.results or not is_interrupted:
            destination.save(run, binary=binary)
    finally:
        if is_first and not as_json:
            print_lines(as_lines(result_tables.parts(run, binary=binary)))
    has_failed = run.faults or not run.results
    raise typer.Exit(_INTERRUPTED if is_interrupted else int(bool(has_failed)))
