"""Overload, bad requests, clients that leave, and stopping. A loop that never ends is the load."""

import asyncio
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import openai
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from programs import COUNT_DOWN, assembled
from servers import Client, answer_of, serving, wait_until

import blockwright as bw
from blockwright.runtime.generating.scheduler import Scheduler
from blockwright.serving import Limits
from blockwright.serving.models import ServedModel
from blockwright.serving.workers import Workers

ENDLESS = "/models/count", {"inputs": {"n": -1}}
SHORT = "/models/count", {"inputs": {"n": 3}}


@pytest.fixture(scope="module")
def count_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("count") / "count.bwx"
    assembled(["%n: int64[]"], COUNT_DOWN, ["%left"]).save(path)
    return path


@pytest.fixture(scope="module")
def server(embedder_file):
    limits = Limits(max_items=20, max_tokens=200, max_body_bytes=60_000)
    with serving(embedder_file, limits=limits) as client:
        yield client


def test_a_full_queue_refuses_and_leaving_cancels(count_file):
    with serving(count_file, threads=1, limits=Limits(max_requests=2)) as server:
        running, waiting = server.send(*ENDLESS), server.send(*ENDLESS)
        server.wait_for_requests(2)
        refused = server.send(*SHORT).getresponse()
        assert (refused.status, refused.getheader("Retry-After")) == (429, "1")
        with pytest.raises(openai.RateLimitError):
            server.openai().embeddings.create(model="count", input="a")
        assert server.ask("/health")[0] == 200
        for connection in (waiting, running):
            connection.close()
        server.wait_for_requests(0)
        assert server.ask(*SHORT) == (200, {"outputs": {"left": 0}})
        assert server.metric("blockwright_request_seconds_count", status="499") == 2


def test_the_deadline_stops_the_work_and_a_body_that_never_comes(count_file):
    with serving(count_file, threads=1, limits=Limits(timeout=0.5)) as server:
        assert server.ask(*ENDLESS)[0] == 504
        wait_until(lambda: server.ask(*SHORT)[0] == 200)
        assert server.ask(SHORT[0], b"{", {"Content-Length": "99"})[0] == 504


@pytest.mark.parametrize("is_left", [True, False])
def test_a_stream_that_is_left_or_times_out_frees_the_cache(generator_file, monkeypatch, is_left):
    file, limits = generator_file("LlamaForCausalLM"), Limits(timeout=60 if is_left else 2)
    with serving({"chat": file}, limits=limits) as server:
        step, generator = Scheduler._run_parts, server.app.state.catalog.models["chat"].pipeline

        def stall(scheduler, parts):
            if len(parts[0].sequence.tokens) < 20:
                step(scheduler, parts)

        monkeypatch.setattr(Scheduler, "_run_parts", stall)
        options = {"model": "chat", "prompt": "a", "stream": True, "max_tokens": 99}
        with server.openai().completions.create(**options, extra_body={"min_tokens": 99}) as stream:
            next(stream)
            assert generator.tokens_in_use
            if not is_left:
                with pytest.raises(openai.APIError, match="timed out"):
                    list(stream)
        wait_until(lambda: not generator.tokens_in_use)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "JSON object"),
        (b"[]", 400, "JSON object"),
        (b"\xff\xfe\xff", 400, ""),
        (b"[" * 50_000, 400, ""),
        (b'{"input": "\\ud800"}', 400, "input"),
        (b'{"input": "a", "\\ud800": 1}', 400, ""),
        ({}, 400, "input: Field required"),
        ({"input": []}, 400, "no inputs"),
        ({"input": ["a", ""]}, 400, "item 2 is an empty"),
        ({"input": ["a", 1]}, 400, "input"),
        ({"input": [[]]}, 400, "token ids"),
        ({"input": [[2], [10**30]]}, 400, "item 2: token ids"),
        ({"input": [2] * 25}, 400, "24 tokens"),
        ({"input": "a " * 30}, 400, "--truncate"),
        ({"input": ["a"] * 21}, 400, "limit is 20"),
        ({"input": ["a " * 20] * 20}, 400, "over 200 tokens"),
        ({"input": "a", "dimensions": 33}, 400, "at most 32"),
        ({"input": "a", "pooling": "cls"}, 400, "pooling is not supported"),
        ({"input": "a" * 60_000}, 413, "60,000 bytes"),
    ],
    ids=lambda value: str(value)[:30].encode("ascii", "replace").decode(),
)
def test_a_bad_body_is_refused_with_its_cause(server, body, status, words):
    found, answer = server.ask("/v1/embeddings", body)
    assert (found, words in answer["error"]["message"]) == (status, True), answer


def test_tensors_are_limited_with_their_outputs(generator_file):
    with serving(
        {"m": generator_file("LlamaForCausalLM")}, limits=Limits(max_upload_bytes=9999)
    ) as server:
        for length, status in ((2, 200), (20, 413)):
            inputs = {name: [[1] * length] for name in ("input_ids", "attention_mask")}
            assert server.ask("/models/m", {"inputs": inputs})[0] == status


def test_a_body_with_no_length_is_counted_as_it_comes(server):
    assert server.ask("/embed", iter([b" " * 40_000] * 2))[0] == 413
    assert server.ask("/embed", iter([b'{"inputs":', b' "a"}']))[0] == 200
    assert server.ask("/v1/absent", {})[1]["error"]["code"] == "unknown_url"


def test_clients_share_batches_and_get_what_they_would_alone(server):
    bodies = [{"inputs": "story " * (n % 20 + 1) if n % 7 else [99_999]} for n in range(200)]
    alone = [server.ask("/embed", body) for body in bodies]
    with ThreadPoolExecutor(32) as clients:
        assert list(clients.map(lambda body: server.ask("/embed", body), bodies)) == alone
    assert {status for status, _ in alone} == {200, 422}


def test_a_failure_is_logged_without_the_request(server, monkeypatch, caplog):
    def fail(served, item, *rest):
        raise KeyError(item)

    monkeypatch.setattr(ServedModel, "_tokenize", fail)
    assert server.ask("/embed", {"inputs": (text := "confidential")})[0] == 500
    assert "KeyError" in caplog.text
    assert text not in caplog.text + server.ask("/metrics")[1]


def test_it_is_ready_only_after_warming_up(count_file, monkeypatch):
    warm = threading.Event()
    monkeypatch.setattr(ServedModel, "warm_up", lambda served: warm.wait(60))
    with serving(count_file, waits=False) as server:
        assert server.ask("/health")[0] == server.ask(*SHORT)[0] == 503
        warm.set()
        wait_until(lambda: server.ask("/health")[0] == 200)


def test_the_key(embedder_file):
    with serving({"e": embedder_file}, api_key="s3cret", truncate=True) as server:
        assert server.openai("s3cret").embeddings.create(model="e", input="a " * 99).data
        for key in ("s3cre", "s3cret2"):
            with pytest.raises(openai.AuthenticationError):
                server.openai(key).models.list()
        assert server.ask("/embed", {"inputs": "a"}, {"Authorization": "Bearer \xe9"})[0] == 401
        assert [server.ask(path)[0] for path in ("/health", "/docs", "/metrics")] == [200, 200, 401]
    with pytest.raises(ValueError, match="API key is empty"):
        bw.serving.create_app(embedder_file, api_key="")


@contextmanager
def start_command(*arguments):
    code = "import sys; sys.modules['torch'] = sys.modules['ray'] = None; "
    code += "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL); "  # even under nohup
    code += "from blockwright.cli import main; main()"
    command = [sys.executable, "-c", code, "serve", "--port", "0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("Ready at"))
            assert "http://127.0.0.1:" in line
            yield process, Client(int(line.rpartition(":")[2]))
        finally:
            process.kill()


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_finishes_what_was_accepted(embedder_file, ending):
    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port))

    with start_command(f"small={embedder_file}") as (process, server):
        body = b'{"input": "confidential", "model": "small"}'
        accepted = server.send("/v1/embeddings", body[:9], {"Content-Length": str(len(body))})
        server.wait_for_requests(1)
        process.send_signal(ending)
        wait_until(is_closed)
        accepted.send(body[9:])
        assert answer_of(accepted)[0] == 200
        assert (process.wait(60), process.stderr.read()) == (0, "")


def test_the_command_warns_and_refuses(command, count_file, monkeypatch):
    monkeypatch.setattr("blockwright.serving.server.run_app", lambda *arguments: None)
    assert "warning" not in command("serve", count_file)[2]
    assert "no --api-key" in command("serve", count_file, "--host", "0.0.0.0")[2]
    monkeypatch.setenv("BLOCKWRIGHT_API_KEY", "k")
    assert "warning" not in command("serve", count_file, "--host", "0.0.0.0")[2]
    for words, arguments in {
        "NAME=FILE": [count_file],
        "absent.bwx": ["absent.bwx"],
        "with its unit": ["--max-body", "5"],
        "needs --ray": ["--replicas", "2"],
    }.items():
        status, _, err = command("serve", count_file, *arguments)
        assert (status, words in err) == (2, True), err


def test_it_can_be_mounted_in_another_application(embedder_file):
    outer = FastAPI()
    outer.mount("/inner", bw.serving.create_app(embedder_file, api_key="k"))
    with TestClient(outer) as client:
        wait_until(lambda: client.get("/inner/health").status_code == 200)
        assert client.get("/inner/v1/models").json()["error"]["code"] == "invalid_api_key"


def test_work_that_is_left_while_it_waits_for_a_thread_never_runs():
    async def leave_the_second():
        workers, release, ran = Workers(1), threading.Event(), []
        works = release.wait, lambda: ran.append(2), lambda: ran.append(3)
        *left, last = (asyncio.create_task(workers.run(work)) for work in works)
        await asyncio.sleep(0)
        for task in left:
            task.cancel()
        release.set()
        await last
        return ran

    assert asyncio.run(leave_the_second()) == [3]


def test_a_language_model_that_cannot_generate_takes_tensors(generator_file, tmp_path):
    definition = bw.runtime.load(generator_file("LlamaForCausalLM"))._definition
    bw.runtime.Program(replace(definition, entries={})).save(tmp_path / "old.bwx")
    with serving(tmp_path / "old.bwx") as server:
        inputs = {"input_ids": [[1, 5]], "attention_mask": [[1, 1]]}
        assert server.ask("/models/old", {"inputs": inputs})[0] == 200
        assert server.ask("/v1/completions", {"prompt": "a"})[0] == 400


def test_a_chat_with_no_limit_fits_a_small_cache(generator_file):
    with serving(generator_file("LlamaForCausalLM"), cache_tokens=128) as server:
        body = {"messages": [{"role": "user", "content": "Hi"}], "min_tokens": 99}
        assert server.ask("/v1/chat/completions", body)[1]["usage"]["completion_tokens"] == 32
