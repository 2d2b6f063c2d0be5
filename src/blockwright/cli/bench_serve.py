"""`blockwright bench serve`"""

from contextlib import ExitStack
from importlib import resources
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from blockwright.cli.bench_output import BenchmarkOutput, OutputFiles, Rounds
from blockwright.cli.output import JsonFlag
from blockwright.cli.text_options import announce
from blockwright.core.errors import CheckFailedError
from blockwright.formats import options


def serve(
    target: Annotated[
        str, Argument(help="A .bwx to serve, or the address of an OpenAI-compatible server.")
    ],
    data: Annotated[
        Path | None, Option(help="A file of texts to send.", show_default="English sentences")
    ] = None,
    clients: Annotated[
        list[int] | None,
        Option(
            min=1,
            max=4096,
            help="How many send at once. Repeat it for more.",
            show_default="1, and 32 for embeddings or 8 for chat",
        ),
    ] = None,
    route: Annotated[
        str | None, Option(help="embeddings or chat.", show_default="the one that answers")
    ] = None,
    model: Annotated[str | None, Option(help="Its name there.", show_default="the first")] = None,
    new_tokens: Annotated[int, Option(min=1, help="The length of each answer in a chat.")] = 128,
    time: Annotated[str, Option(help="How long each number of clients is timed.")] = "9s",
    api_key: Annotated[
        str | None, Option(envvar="BLOCKWRIGHT_API_KEY", help="The server's bearer token.")
    ] = None,
    threads: Annotated[
        int | None, Option(min=1, help="Threads for a .bwx.", show_default="all")
    ] = None,
    rounds: Rounds = 3,
    output: OutputFiles = None,
    as_json: JsonFlag = False,
) -> None:
    """Load a server with clients, and measure its rate and its latency.

    A .bwx is served on loopback for the purpose, and an embedder is compared with direct calls.
    """
    from blockwright.bench.results import Finding, Problem, Result
    from blockwright.bench.serving import measuring
    from blockwright.runtime import load
    from blockwright.tasks.datasets import DataOptions

    destination, seconds = BenchmarkOutput(output, as_json), options.parse_duration(time, "--time")
    if route not in (None, *measuring.ROUTES):
        raise ValueError(f"--route must be {' or '.join(measuring.ROUTES)}, got {route!r}")
    if not seconds:
        raise ValueError("--time must be more than 0")
    file = data or Path(str(resources.files("blockwright.workflows") / "calibration.txt"))
    records = DataOptions().open_table(file).extract_texts(wants_labels=False).texts
    if not (texts := [text for record in records if (text := " ".join(record).strip())]):
        raise ValueError(f"{file} has no texts")
    findings: list[Finding] = []
    with ExitStack() as stack:
        url, is_file = target, "://" not in target
        if is_file and ":" in target and not Path(target).exists():
            raise ValueError(f"there is no file {target}; an address begins with http://")
        if is_file:
            url, ready = stack.enter_context(measuring.start_server(Path(target), threads))
            findings.append(Result("serve/start to ready", "s", [ready]))
        server = measuring.Server(url, api_key)
        route, ask = request = server.choose_request(model, route, new_tokens)
        announce(f"Measuring {route} at {url}")
        program = load(target, threads=threads) if is_file and route == "embeddings" else None
        if program:
            findings += measuring.measure_added_latency(server, ask, program, texts)
        counts = list(dict.fromkeys(clients or [1, 8 if route == "chat" else 32]))
        findings += measuring.measure_load(server, request, texts, counts, seconds, rounds, program)
    destination.deliver(findings, measuring.as_tables(findings))
    if any(isinstance(finding, Problem) for finding in findings):
        raise CheckFailedError("some requests failed")
