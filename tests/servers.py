"""Servers on loopback, and a plain client of them."""

import http.client
import json
import socket
import threading
import time
from contextlib import closing, contextmanager

import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

import blockwright as bw


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Client:
    def __init__(self, port, app=None):
        self.port, self.app, self.url = port, app, f"http://127.0.0.1:{port}"

    def openai(self, key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def send(self, path, body=None, headers=None):
        """The connection, whose answer has not been read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        headers = {"Content-Type": "application/json", **(headers or {})}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, *request):
        return answer_of(self.send(*request))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        found = (x for x in samples if x.name == name and labels.items() <= x.labels.items())
        return sum(sample.value for sample in found)

    def wait_for_requests(self, count):
        wait_until(lambda: self.metric("blockwright_requests_in_progress") == count)


def answer_of(connection):
    """The status, and the body."""
    with closing(connection):
        response = connection.getresponse()
        text, is_json = response.read().decode(), "json" in response.getheader("Content-Type")
        return response.status, json.loads(text) if is_json else text


@contextmanager
def serving(paths, waits=True, **options):
    """In a thread of this process."""
    app = bw.serving.create_app(paths, **options)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = Client(listener.getsockname()[1], app)
        (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        try:
            wait_until(lambda: server.started)
            wait_until(lambda: not waits or app.state.warming.done())
            assert not waits or not app.state.warming.exception()
            yield client
        finally:
            server.should_exit = True
            thread.join(60)
