"""One job in a process of its own, so that its crash or hang costs the others nothing."""

import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import import_module
from typing import IO, Any

from blockwright.bench.job import BenchmarkJob
from blockwright.bench.result_json import problem_from, result_as_data, result_from
from blockwright.bench.results import Finding, Problem, Result
from blockwright.core.errors import FormatError, WrongResultError

_GRACE_SECONDS = 5


def _end(process: subprocess.Popen[bytes]) -> None:
    """With all that it started. One stuck in a driver may never go, and is not waited for."""
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)


def _pass_on(stream: IO[bytes], lines: queue.Queue[bytes]) -> None:
    with stream:
        for line in stream:
            if line.endswith(b"\n"):
                lines.put(line)
    lines.put(b"")


def _last_words(process: subprocess.Popen[bytes], errors: IO[bytes]) -> str:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
    errors.seek(max(errors.seek(0, os.SEEK_END) - 2000, 0))
    last = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    status = process.returncode or 0
    how = f"by signal {-status}" if status < 0 else f"with status {status}"
    return f"its process ended {how}" + (f": {last}" if last else "")


def _heard(job: BenchmarkJob, line: bytes) -> Any:
    kind, data = json.loads(line)
    try:
        return {"result": result_from, "problem": problem_from}.get(kind, lambda own: own)(data)
    except FormatError as error:
        return Problem(job.name, "failed", f"it gave a bad figure: {error}", device=job.device)


def run(job: BenchmarkJob, timeout: float) -> Generator[Finding | dict[str, Any], None, None]:
    """Findings as they come. A job that gives none for `timeout` seconds is stopped."""
    timeout += job.settings.get("seconds", 0)
    place = job.settings.get("path") or None
    with (
        tempfile.TemporaryDirectory(
            prefix="blockwright-", dir=place, ignore_cleanup_errors=True
        ) as folder,
        tempfile.TemporaryFile() as errors,
    ):
        process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                __name__,
                json.dumps(asdict(replace(job, scratch=os.path.abspath(folder)))),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=os.environ | job.environment,
            start_new_session=True,
        )
        try:
            lines: queue.Queue[bytes] = queue.Queue()
            threading.Thread(target=_pass_on, args=(process.stdout, lines), daemon=True).start()
            while line := lines.get(timeout=timeout):
                if (found := _heard(job, line)) is None:
                    return
                yield found
            yield Problem(job.name, "failed", _last_words(process, errors), device=job.device)
        except queue.Empty:
            reason = f"it gave nothing for {timeout:g} s, and was stopped"
            yield Problem(
                job.name, "failed", reason, "raise --timeout if it is only slow", job.device
            )
        finally:
            _end(process)
            if process.stdin:
                process.stdin.close()


def _findings(job: BenchmarkJob) -> Iterator[Any]:
    module, _, name = job.function.partition(":")
    try:
        yield from getattr(import_module(f"..{module}", __package__), name)(job)
    except WrongResultError as error:
        yield Problem(job.name, "wrong", str(error), device=job.device)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:400] or type(error).__name__
        yield Problem(job.name, "failed", reason, device=job.device)


def _follow_the_parent(job: BenchmarkJob) -> None:
    """Its end closes our input, even if it was killed and could not tidy up."""
    os.read(0, 1)
    shutil.rmtree(job.scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL) if hasattr(os, "killpg") else os._exit(1)


def _serve(job: BenchmarkJob) -> None:
    threading.Thread(target=_follow_the_parent, args=(job,), daemon=True).start()
    with os.fdopen(os.dup(1), "w") as parent:
        os.dup2(2, 1)  # Libraries print what they like.
        for found in _findings(job):
            if isinstance(found, Result):
                message = "result", result_as_data(found)
            else:
                message = ("problem", asdict(found)) if isinstance(found, Problem) else ("", found)
            print(json.dumps(message), file=parent, flush=True)
        print(json.dumps(("end", None)), file=parent, flush=True)


if __name__ == "__main__":
    _serve(BenchmarkJob(**json.loads(sys.argv[1])))
