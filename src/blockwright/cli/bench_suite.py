"""`blockwright bench`, with no subcommand"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from blockwright.cli.bench_output import BenchmarkOutput, OutputFiles
from blockwright.cli.output import BinaryFlag, JsonFlag, errors, print_lines
from blockwright.formats import options

if TYPE_CHECKING:
    from blockwright.bench.job import BenchmarkJob

_INTERRUPTED = 130


def suite(
    names: Annotated[
        list[str] | None,
        Argument(
            help="Run these: compute, memory, latency, transfer, gemm, linear, attention, model, "
            "conv, lstm, adamw, sustained, collectives, disk, llm, or those in a TOML file.",
            show_default="all but conv, lstm and adamw",
        ),
    ] = None,
    full: Annotated[bool, Option("--full", help="Measure more sizes, for longer.")] = False,
    device: Annotated[
        list[str] | None,
        Option(help="Run on cpu, cuda or cuda:N. Repeat it for more.", show_default="all"),
    ] = None,
    path: Annotated[Path | None, Option(help="Measure the disk that holds this folder.")] = None,
    model: Annotated[
        str | None, Option(help="For llm, use this hub name or folder.", show_default="random")
    ] = None,
    timeout: Annotated[
        str, Option(help="Stop a benchmark that is silent for this long, such as 90s or 1h.")
    ] = "10m",
    output: OutputFiles = None,
    binary: BinaryFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure this machine, and our kernels on it. `blockwright bench` alone does this.

    Each benchmark runs in a separate process. The exit status is 1 after a failure or a wrong
    value, or if nothing ran. Ctrl-C or SIGTERM keeps what has finished, and exits with 130.
    """
    from blockwright.bench.report import result_tables
    from blockwright.bench.report.tables import as_lines
    from blockwright.bench.suite import plan, runner

    if not (seconds := options.parse_duration(timeout, "--timeout")):
        raise ValueError(f"--timeout must be above zero, got {timeout!r}")
    benchmarks = plan.choose_benchmarks(
        names or (), full=full, flags={"path": path and str(path), "model": model}
    )
    is_first = not plan.launched_rank()
    destination = BenchmarkOutput(output if is_first else None, as_json and is_first)

    def show_progress(job: "BenchmarkJob", done: int, total: int) -> None:
        if is_first:
            errors.print(f"[{done + 1}/{total}] {job.name} on {job.device}")

    machine_results, is_interrupted = runner.run(benchmarks, device or (), seconds, show_progress)
    try:
        # Stopped before anything had finished, it must not replace an earlier run's file.
        if machine_results.results or not is_interrupted:
            destination.save(machine_results, binary=binary)
    finally:
        if is_first and not as_json:
            print_lines(as_lines(result_tables.as_parts(machine_results, binary=binary)))
    has_failed = machine_results.faults or not machine_results.results
    raise Exit(_INTERRUPTED if is_interrupted else int(bool(has_failed)))
