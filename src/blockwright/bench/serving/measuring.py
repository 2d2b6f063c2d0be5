"""A server's rate and latency under load, and for a file of ours, what serving it adds."""

import json
import re
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.markup import escape

from blockwright.bench.report.tables import make_table
from blockwright.bench.results import Finding, Problem, Result, format_count
from blockwright.bench.serving.load import (
    Ask,
    Connection,
    LoadGenerator,
    ServerError,
    Tally,
    ask_chat,
    ask_embedding,
)
from blockwright.core.units import format_quantity
from blockwright.runtime import Program

ROUTES = "embeddings", "chat"
_IDLE_TEXTS, _MAPPED_TEXTS = 200, 2000


class Server(NamedTuple):
    url: str
    api_key: str | None

    def read(self, route: str) -> bytes:
        with closing(Connection(self.url, self.api_key)) as connection:
            return connection.ask(route).read()

    def read_cpu_seconds(self) -> float | None:
        """If it tells Prometheus."""
        with suppress(ServerError):
            found = re.search(rb"^process_cpu_seconds_total (\S+)", self.read("/metrics"), re.M)
            return float(found[1]) if found else None
        return None

    def read_first_model(self, option: str = "--model") -> str:
        try:
            return str(json.loads(self.read("/v1/models"))["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            raise ValueError(f"{self.url} lists no models at /v1/models; give {option}") from None

    def choose_request(self, model: str | None, route: str | None, tokens: int) -> tuple[str, Ask]:
        """Unless they are given, the first model, and whichever route it answers."""
        model = model or self.read_first_model()
        chat = partial(ask_chat, model=model, tokens=tokens)
        asks: dict[str, list[Ask]] = {
            "embeddings": [partial(ask_embedding, model=model)],
            "chat": [chat, partial(chat, is_exact=False)],
        }
        causes = {}
        for name, ask in [
            (one, ask) for one in ([route] if route else ROUTES) for ask in asks[one]
        ]:
            with closing(Connection(self.url, self.api_key)) as connection:
                try:
                    ask(connection, "Hello")
                    return name, ask
                except ServerError as error:
                    causes[name] = f"for {name}, {error}"
        raise ValueError("; ".join(causes.values()))


@contextmanager
def start_server(file: Path, threads: int | None) -> Iterator[tuple[str, float]]:
    """`blockwright serve` in a process of its own: its address, and the seconds until ready."""
    command = [sys.executable, "-m", "blockwright", "serve", "--port=0", "--truncate"]
    command += [f"--threads={threads}"] * bool(threads) + ["--", str(file)]
    began, said = time.perf_counter(), list[str]()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr or ():
                if line.startswith("Ready at "):
                    yield line.split()[-1], time.perf_counter() - began
                    return
                said.append(line)
            raise ValueError("".join(said).strip().removeprefix("error: "))
        finally:
            process.terminate()


def measure_added_latency(
    server: Server, ask: Ask, program: Program, texts: Sequence[str]
) -> Iterator[Result]:
    """Each text goes to the idle server, and then through a call in this process."""
    samples = []
    with closing(Connection(server.url, server.api_key)) as connection:
        for text in 2 * [*texts[:_IDLE_TEXTS]]:  # the first pass makes the plans
            times = []
            for run in (partial(ask, connection, text), partial(program, text)):
                time.sleep(0.003)  # until the other's threads have stopped spinning
                began = time.perf_counter()
                run()
                times.append(time.perf_counter() - began)
            samples.append(times)
    served, called = np.array(samples[len(samples) // 2 :]).T
    yield Result("serve/embeddings/idle latency", "s", served.tolist())
    yield Result("serve/embeddings/added latency", "s", (served - called).tolist())


def _time_map(program: Program, texts: Sequence[str]) -> float:
    """Texts for each CPU second."""
    sample = (list(texts) * (_MAPPED_TEXTS // len(texts) + 1))[:_MAPPED_TEXTS]
    began = time.process_time()
    deque(program.map(sample), 0)
    return len(sample) / (time.process_time() - began)


def _summarise(name: str, unit: str, variant: str, tallies: Sequence[Tally]) -> Iterator[Finding]:
    rates = [sum(tally.units) / tally.seconds for tally in tallies]
    refused = sum(len(tally.refusals) for tally in tallies)
    yield Result(f"{name}/rate", unit, rates, variant=variant, facts={"refused": refused})
    for figure, field in {"latency": "latencies", "first token": "first_bytes"}.items():
        if times := [getattr(tally, field) for tally in tallies if getattr(tally, field)]:
            for label, share in {"median": 50, "p99": 99}.items():
                samples = [float(np.percentile(row, share)) for row in times]
                yield Result(f"{name}/{label} {figure}", "s", samples, variant=variant)
    if refused:
        yield f"With {variant}, the server refused {format_count(refused, 'request')}."
    if failures := [failure for tally in tallies for failure in tally.failures]:
        reason = f"with {variant}, {format_count(len(failures), 'request')} failed: {failures[0]}"
        yield Problem(name, "failed", reason)


def measure_load(
    server: Server,
    request: tuple[str, Ask],
    texts: Sequence[str],
    clients: Sequence[int],
    seconds: float,
    rounds: int,
    program: Program | None,
) -> Iterator[Finding]:
    """The numbers of clients take turns, and so does `map` on `program`, if there is one."""
    route, ask = request
    name, unit = f"serve/{route}", "tokens/s" if route == "chat" else "records/s"
    load = LoadGenerator(server.url, server.api_key, ask, texts)
    tallies = {count: list[Tally]() for count in clients}
    per_cpu_second, mapped = {count: list[float]() for count in clients}, list[float]()
    for _ in range(rounds + 1):  # the first warms up
        for count in clients:
            before = server.read_cpu_seconds()
            tallies[count].append(tally := load.run(count, seconds / rounds))
            if before is not None and (used := (server.read_cpu_seconds() or 0) - before) > 0:
                per_cpu_second[count].append(sum(tally.units) / used)
        mapped += [_time_map(program, texts)] if program else []
    for count in clients:
        variant = format_count(count, "client")
        yield from _summarise(name, unit, variant, tallies[count][1:])
        if samples := per_cpu_second[count][1:]:
            yield Result(f"{name}/per CPU second", unit, samples, variant=variant)
    if mapped:
        yield Result(f"{name}/per CPU second", unit, mapped[1:], variant="map, with no server")


def as_tables(findings: Sequence[Finding]) -> Iterator[object]:
    rows: dict[str, dict[str, str]] = {}
    for result in findings:
        if isinstance(result, Result):
            text = format_quantity(result.value, result.unit)
            rows.setdefault(result.variant, {})[result.name.rpartition("/")[2]] = text
    alone = rows.pop("", {})
    figures = list(dict.fromkeys(figure for row in rows.values() for figure in row))
    table = make_table("", "", *figures)
    for variant, row in rows.items():
        table.add_row(escape(variant), *(row.get(figure, "") for figure in figures))
    yield table
    yield from (f"{figure.capitalize()}: {text}" for figure, text in alone.items())
    yield from (str(finding) for finding in findings if not isinstance(finding, Result))
