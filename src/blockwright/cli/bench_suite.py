"""`blockwright bench`, with no subcommand"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from blockwright.cli.bench_output import BenchmarkOutput, OutputFiles
from blockwright.cli.output import BinaryFlag, JsonFlag, errors, print_lines
from blockwright.formats import options

_INTERRUPTED = 130


def suite(
    names: Annotated[
        list[str] | None,
        Argument(
            help="Run these: compute, memory, latency, transfer, gemm, linear, attention, "
            "dense_attention, model, conv, lstm, adamw, sustained, collectives, disk, llm, "
            "throughput, or those in a TOML file.",
            show_default="the quick ones",
        ),
    ] = None,
    full: Annotated[bool, Option("--full", help="Measure more sizes, for longer.")] = False,
    preset: Annotated[str | None, Option(help="Run the cases of a published guide: azure.")] = None,
    device: Annotated[
        list[str] | None,
        Option(help="Run on cpu, cuda or cuda:N. Repeat it for more.", show_default="all"),
    ] = None,
    path: Annotated[Path | None, Option(help="Measure the disk that holds this folder.")] = None,
    model: Annotated[
        str | None, Option(help="For llm, use this hub name or folder.", show_default="random")
    ] = None,
    generator: Annotated[
        str | None,
        Option(help="For throughput, use this .bwx file, or this OpenAI-compatible server."),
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
    With -o, and --full or --preset, the same command then goes on from there.
    """
    from blockwright.bench.report import result_tables
    from blockwright.bench.report.tables import as_lines
    from blockwright.bench.suite import plan, runner
    from blockwright.bench.suite.journal import Journal

    if not (seconds := options.parse_duration(timeout, "--timeout")):
        raise ValueError(f"--timeout must be above zero, got {timeout!r}")
    flags = {"path": path and str(path), "model": model, "generator": generator}
    benchmarks = plan.choose_benchmarks(names or (), full=full, flags=flags, preset=preset)
    is_first = not plan.launched_rank()
    destination = BenchmarkOutput(output if is_first else None, as_json and is_first)

    # The ranks of a launcher must all run the same jobs.
    is_long = preset or any(settings["full"] for settings in benchmarks.values())
    can_resume = is_long and plan.launched_rank() is None
    journal = Journal(Path(f"{output[0]}.unfinished") if output and can_resume else None)

    def announce(text: str) -> None:
        if is_first:
            errors.print(text, soft_wrap=True)

    machine_results, is_interrupted = runner.run(
        benchmarks, device or (), seconds, journal, announce
    )
    try:
        # Stopped before anything had finished, it must not replace an earlier run's file.
        if machine_results.results or not is_interrupted:
            destination.save(machine_results, binary=binary)
        if not is_interrupted:
            journal.remove()
        elif journal.path:
            announce("Repeat the command to go on from here.")
    finally:
        if is_first and not as_json:
            print_lines(as_lines(result_tables.as_parts(machine_results, binary=binary)))
    has_failed = machine_results.faults or not machine_results.results
    raise Exit(_INTERRUPTED if is_interrupted else int(bool(has_failed)))
