"""The Hugging Face hub on loopback, and a process that runs commands against it."""

import contextlib
import hashlib
import io
import json
import os
import socket
import struct
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

UNREACHABLE = 0
GATED = "Access to model org/model is restricted"


class Handler(BaseHTTPRequestHandler):
    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        status = next((code for end, code in hub.failures.items() if path.endswith(end)), None)
        if status == UNREACHABLE:  # the connection is reset
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return os.close(self.connection.detach())
        if status == 403:
            return self.answer(status, X_Error_Code="GatedRepo", X_Error_Message=GATED)
        if status:
            return self.answer(status)
        if path.startswith("/api/models/org/model/tree/"):
            return self.answer(200, b"[]")
        if not path.startswith("/org/model/resolve/"):
            return self.answer(404, X_Error_Code="RepoNotFound")
        revision, _, name = path.removeprefix("/org/model/resolve/").partition("/")
        if (commit := hub.branches.get(revision, revision)) not in hub.commits:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if not (file := hub.commits[commit] / name).is_file():
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        body = file.read_bytes()
        return self.answer(200, body, X_Repo_Commit=commit, ETag=hashlib.sha1(body).hexdigest())

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


class MockHub(ThreadingHTTPServer):
    """It has one model, org/model. `failures` gives a status for each ending of a path."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.branches, self.failures, self.requests = {}, {}, {}, []
        threading.Thread(target=self.serve_forever, daemon=True).start()
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("HF_", "HUGGING")) and not name.lower().endswith("_proxy")
        }
        # The hub's client reads these when it is imported, so it needs a process of its own.
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.client = subprocess.Popen([sys.executable, __file__], env=environment, **pipes)

    def push(self, folder, branch="main"):
        commit = self.branches[branch] = hashlib.sha1(bytes(folder)).hexdigest()
        self.commits[commit] = folder
        return commit

    def command(self, *arguments):
        """The exit status, standard output and standard error."""
        print(json.dumps(list(map(str, arguments))), file=self.client.stdin, flush=True)
        return json.loads(self.client.stdout.readline())

    def close(self):
        self.client.communicate()
        self.shutdown()
        self.server_close()


def run_commands():
    from blockwright.cli import main

    time.sleep = lambda seconds: None  # the hub's client waits between its tries
    for line in sys.stdin:
        sys.argv, out, err = ["blockwright", *json.loads(line)], io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                main()
            except SystemExit as ended:
                status = ended.code
        print(json.dumps([status, out.getvalue(), " ".join(err.getvalue().split())]), flush=True)


if __name__ == "__main__":
    run_commands()
