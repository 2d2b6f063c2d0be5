"""Clients of any OpenAI-compatible server. Each sends a request as soon as it has an answer."""

import http.client
import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlsplit

_TIMEOUT_SECONDS = 600
_OVERLOADED = 429, 503
_PAUSE_SECONDS = 0.05  # after a refusal


class ServerError(OSError):
    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(f"the server answered {status}: {body[:300].decode(errors='replace')!r}")
        self.status = status


class Connection:
    """It stays open from one request to the next."""

    def __init__(self, url: str, api_key: str | None) -> None:
        parts, secure = urlsplit(url), http.client.HTTPSConnection
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"an address is such as http://127.0.0.1:8000, got {url!r}")
        kind = secure if parts.scheme == "https" else http.client.HTTPConnection
        self._http = kind(parts.hostname, parts.port, timeout=_TIMEOUT_SECONDS)
        self._base = parts.path.rstrip("/") or "/v1"  # as OpenAI's clients take it
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def ask(self, route: str, body: Any = None) -> http.client.HTTPResponse:
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        path = self._base + route[3:] if route.startswith("/v1/") else route
        self._http.request(method, path, data, self._headers)
        if (response := self._http.getresponse()).status != 200:
            raise ServerError(response.status, response.read())
        return response

    def close(self) -> None:
        self._http.close()


class Answer(NamedTuple):
    units: int
    """Texts embedded, or tokens written."""
    first_byte: float | None = None
    """When a stream's first text came, on the clock of `time.perf_counter`."""
    prompt_tokens: int | None = None


Ask = Callable[[Connection, str], Answer]


def ask_embedding(connection: Connection, text: str, *, model: str) -> Answer:
    body = {"model": model, "input": text, "encoding_format": "base64"}
    return Answer(len(json.load(connection.ask("/v1/embeddings", body))["data"]))


def _ask_for_stream(connection: Connection, route: str, body: dict[str, Any]) -> Answer:
    """Tokens are as the server counts them."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    first, usage = None, None
    for line in connection.ask(route, body):
        if line.startswith(b"data:") and b"[DONE]" not in line[:13]:
            if "error" in (event := json.loads(line[5:])):
                raise ServerError(200, line)
            for choice in event.get("choices") or ():
                if choice.get("text") or choice.get("delta", {}).get("content"):
                    first = first or time.perf_counter()
            usage = event.get("usage") or usage
    if usage is None:
        raise ServerError(200, b"a stream that does not say its usage")
    return Answer(usage["completion_tokens"], first, usage.get("prompt_tokens"))


def ask_chat(
    connection: Connection, text: str, *, model: str, tokens: int, is_exact: bool = True
) -> Answer:
    body: dict[str, Any] = {
        "model": model,
        "messages": [{"role": "user", "content": text}],
        "temperature": 0,
    }
    body |= {"max_tokens": tokens} | ({"min_tokens": tokens} if is_exact else {})
    return _ask_for_stream(connection, "/v1/chat/completions", body)


def ask_completion(
    connection: Connection, ids: list[int], *, model: str, tokens: int, fields: Sequence[str]
) -> Answer:
    """`fields` are those by which this server is kept from stopping early.

    It samples, since greedy text repeats itself, which a server can foresee.
    """
    body = {"model": model, "prompt": ids, "temperature": 1, "max_tokens": tokens}
    values = {"min_tokens": tokens, "ignore_eos": True}
    return _ask_for_stream(connection, "/v1/completions", body | {x: values[x] for x in fields})


@dataclass
class Tally:
    seconds: float = 0.0
    units: list[int] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)
    first_bytes: list[float] = field(default_factory=list)
    refusals: list[int] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def _run_client(
    connection: Connection, ask: Ask, texts: Iterator[str], until: list[float], tally: Tally
) -> None:
    with closing(connection):
        while (began := time.perf_counter()) < until[0]:
            try:
                answer = ask(connection, next(texts))
            except (OSError, http.client.HTTPException, ValueError, LookupError) as error:
                if isinstance(error, ServerError) and error.status in _OVERLOADED:
                    tally.refusals.append(error.status)
                else:
                    tally.failures.append(str(error) or repr(error))
                    connection.close()
                time.sleep(_PAUSE_SECONDS)
            else:
                tally.latencies.append(time.perf_counter() - began)
                tally.units.append(answer.units)
                tally.first_bytes += [answer.first_byte - began] if answer.first_byte else []


class LoadGenerator:
    """Each run goes on among the texts from where the last one ended."""

    def __init__(self, url: str, api_key: str | None, ask: Ask, texts: Sequence[str]) -> None:
        self._url, self._api_key, self._ask = url, api_key, ask
        self._texts = itertools.cycle(texts)

    def run(self, clients: int, seconds: float) -> Tally:
        """Requests begin for so many seconds, and all of them are waited for."""
        tally, began = Tally(), time.perf_counter()
        until = [began + seconds]
        shared = self._ask, self._texts, until, tally
        with ThreadPoolExecutor(clients) as pool:
            try:
                connections = (Connection(self._url, self._api_key) for _ in range(clients))
                for client in [pool.submit(_run_client, one, *shared) for one in connections]:
                    client.result()
            finally:
                until[0] = 0  # after a Ctrl-C too
        tally.seconds = time.perf_counter() - began
        return tally
