"""One job in a separate process, so that its crash or hang costs the others nothing."""

import json
import math
import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import import_module
from typing import IO, Any

from blockwright.bench.job import BenchmarkJob
from blockwright.bench.result_json import parse_problem, parse_result, result_as_data
from blockwright.bench.results import Finding, Problem, Result, first_line
from blockwright.core.errors import FormatError, WrongResultError

_GRACE_SECONDS = 5
_PARSERS = {"result": parse_result, "problem": parse_problem}


def _kill_process_group(process: subprocess.Popen[bytes]) -> None:
    """A process that is stuck in a driver may never go, and is not waited for."""
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)


def _forward_lines(stream: IO[bytes], lines: queue.Queue[bytes]) -> None:
    with stream:
        for line in stream:
            if line.endswith(b"\n"):
                lines.put(line)
    lines.put(b"")


def _describe_exit(process: subprocess.Popen[bytes], errors: IO[bytes]) -> str:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
    errors.seek(max(errors.seek(0, os.SEEK_END) - 2000, 0))
    last = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    status = process.returncode or 0
    how = f"by signal {-status}" if status < 0 else f"with status {status}"
    return f"its process ended {how}" + (f": {last}" if last else "")


def _parse_message(job: BenchmarkJob, line: bytes) -> Any:
    tag, data = json.loads(line)
    try:
        return _PARSERS[tag](data) if tag in _PARSERS else data
    except FormatError as error:
        return Problem(job.name, "failed", f"it gave a bad figure: {error}", device=job.device)


def run(
    job: BenchmarkJob, timeout: float, deadline: float = math.inf
) -> Generator[Finding | dict[str, Any], None, None]:
    """Findings as they come. A job that gives none for `timeout` seconds is stopped, and fails.

    One that is still running at the `deadline`, by `time.monotonic`, is stopped without a word.
    """
    timeout += job.settings.get("seconds", 0)
    parent_folder = job.settings.get("path") or None
    with (
        tempfile.TemporaryDirectory(
            prefix="blockwright-", dir=parent_folder, ignore_cleanup_errors=True
        ) as folder,
        tempfile.TemporaryFile() as errors,
    ):
        job_json = json.dumps(asdict(replace(job, scratch=os.path.abspath(folder))))
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, job_json],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=os.environ | job.environment,
            start_new_session=True,
        )
        try:
            lines: queue.Queue[bytes] = queue.Queue()
            threading.Thread(
                target=_forward_lines, args=(process.stdout, lines), daemon=True
            ).start()
            while line := lines.get(timeout=max(min(timeout, deadline - time.monotonic()), 0)):
                if (finding := _parse_message(job, line)) is None:
                    return
                yield finding
            yield Problem(job.name, "failed", _describe_exit(process, errors), device=job.device)
        except queue.Empty:
            if time.monotonic() >= deadline:
                return
            reason = f"it gave nothing for {timeout:g} s, and was stopped"
            yield Problem(
                job.name, "failed", reason, "raise --timeout if it is only slow", job.device
            )
        finally:
            _kill_process_group(process)
            if process.stdin:
                process.stdin.close()


def _run_benchmark(job: BenchmarkJob) -> Iterator[Any]:
    module, _, name = job.function.partition(":")
    try:
        yield from getattr(import_module(f"blockwright.bench.{module}"), name)(job)
    except WrongResultError as error:
        yield Problem(job.name, "wrong", str(error), device=job.device)
    except Exception as error:
        reason = first_line(error)[:400] or type(error).__name__
        yield Problem(job.name, "failed", reason, device=job.device)


def _exit_with_parent(job: BenchmarkJob) -> None:
    """The parent's exit closes our input, even if it was killed and could not tidy up."""
    os.read(0, 1)
    shutil.rmtree(job.scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL) if hasattr(os, "killpg") else os._exit(1)


def _serve(job: BenchmarkJob) -> None:
    threading.Thread(target=_exit_with_parent, args=(job,), daemon=True).start()
    with os.fdopen(os.dup(1), "w") as parent:
        os.dup2(2, 1)  # Libraries print what they like.
        for finding in _run_benchmark(job):
            if isinstance(finding, Result):
                message = "result", result_as_data(finding)
            else:
                message = (
                    ("problem", asdict(finding)) if isinstance(finding, Problem) else ("", finding)
                )
            print(json.dumps(message), file=parent, flush=True)
        print(json.dumps(("end", None)), file=parent, flush=True)


if __name__ == "__main__":
    _serve(BenchmarkJob(**json.loads(sys.argv[1])))
