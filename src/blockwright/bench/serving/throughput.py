"""A language model's throughput at fixed lengths, behind any OpenAI-compatible server."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from blockwright.bench.job import BenchmarkJob
from blockwright.bench.machine import cases
from blockwright.bench.results import Finding, Problem, Result, settings_as_facts
from blockwright.bench.serving.load import Connection, ServerError, ask_completion
from blockwright.bench.serving.measuring import Server, start_server

_ORDINARY_IDS = 20, 250  # any vocabulary has them, and few are special
_ON_A_CPU, _ON_A_SERVER = (8, 8), (cases.SATURATING_CLIENTS, 1000)  # clients, and requests
_WARM_UP_TOKENS = 8  # for every client at once, since a server prepares for each size of batch
_BAD_REQUEST = 400
_LENGTH_FIELDS = ("min_tokens", "ignore_eos"), ("min_tokens",), ("ignore_eos",)

Message = Finding | dict[str, Any]
"""An empty dict tells the suite only that the job has not hung."""


def _time_request(
    server: Server, model: str, fields: Sequence[str], tokens: int, ids: list[int]
) -> tuple[float, ...]:
    """Its tokens in and out, and the seconds until its first text and until its end."""
    with closing(Connection(server.url, server.api_key)) as connection:
        began = time.perf_counter()
        written, first, read = ask_completion(
            connection, ids, model=model, tokens=tokens, fields=fields
        )
        ended = time.perf_counter()
    return read or len(ids), written, (first or ended) - began, ended - began


def _find_length_fields(server: Server, model: str) -> Sequence[str]:
    """OpenAI's API cannot ask for an exact length, and servers differ in what they add."""
    for fields in _LENGTH_FIELDS:
        with suppress(ServerError):
            _time_request(server, model, fields, 2, list(_ORDINARY_IDS))
            return fields
    return ()


def _measure_lengths(
    ask: Callable[[int, list[int]], tuple[float, ...]],
    model: str,
    lengths: tuple[int, int],
    load: tuple[int, int],
    device: str,
) -> Iterator[Message]:
    (clients, requests), (inputs, outputs), rows = load, lengths, []
    stem = cases.name_throughput(model, cases.name_lengths(inputs, outputs))
    # Unseeded, so that no prefix cache has seen them.
    prompts = (
        np.random.default_rng().integers(*_ORDINARY_IDS, (clients + requests, inputs)).tolist()
    )
    try:
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(partial(ask, min(outputs, _WARM_UP_TOKENS)), prompts[:clients]))
            began = time.perf_counter()
            for row in pool.map(partial(ask, outputs), prompts[clients:]):
                rows.append(row)
                yield {}
        seconds = time.perf_counter() - began
    except ServerError as error:
        if error.status != _BAD_REQUEST:
            raise
        yield Problem(stem, "skipped", str(error), "choose lengths that it takes", device)
        return
    read, written, firsts, ends = np.array(rows).T
    if (written != outputs).any():
        reason = f"the server wrote {written.min():.0f} of {outputs} tokens"
        remedy = "its context must hold them, and it must heed min_tokens or ignore_eos"
        yield Problem(stem, "skipped", reason, remedy, device)
        return
    details: Any = {"device": device, "size": min(clients, requests), "size_unit": "at once"}
    details["facts"] = settings_as_facts({"requests": requests})
    counts = {cases.OUTPUT_TOKENS: written.sum(), cases.TOTAL_TOKENS: (read + written).sum()}
    for figure, tokens in counts.items():
        yield Result(f"{stem}/{figure}", "tokens/s", [seconds], int(tokens), **details)
    waits = {cases.FIRST_TOKEN: firsts, cases.BETWEEN_TOKENS: (ends - firsts) / max(outputs - 1, 1)}
    for figure, times in waits.items():
        if (median := float(np.median(times))) > 0:
            yield Result(f"{stem}/{figure}", "s", [median], **details)


def run(job: BenchmarkJob) -> Iterator[Message]:
    """The key comes from the environment, so that no command line or file holds it."""
    with ExitStack() as stack:
        url, usual = job["generator"], _ON_A_SERVER
        if "://" not in url:
            url, usual = stack.enter_context(start_server(Path(url), None))[0], _ON_A_CPU
        server = Server(url, os.environ.get("BLOCKWRIGHT_API_KEY"))
        clients = job["clients"] or usual[0]
        load = clients, job["requests"] or max(usual[1], clients)
        model = job["served_model"] or server.read_first_model("served_model in a TOML file")
        ask = partial(_time_request, server, model, _find_length_fields(server, model))
        for lengths in job["lengths"]:
            yield from _measure_lengths(ask, model, lengths, load, job.device)
