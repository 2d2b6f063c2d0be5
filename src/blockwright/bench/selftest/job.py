"""Running cases in a worker. It gives a line for each row, and says when a case starts and ends."""

from collections.abc import Iterator
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from blockwright.bench import gpu_timing
from blockwright.bench.job import BenchmarkJob
from blockwright.bench.kernels import gpu_report
from blockwright.bench.results import Finding, Problem, Result, first_line
from blockwright.bench.selftest.cases import Case
from blockwright.core.errors import WrongResultError
from blockwright.tuning.choice import RULE


def _run_case(case: Case, like: torch.Tensor) -> Iterator[Finding | dict[str, Any]]:
    module, _, name = case.function.partition(":")
    function = getattr(import_module(f"blockwright.bench.selftest.{module}"), name)
    if module == "timings":
        for step in function(like, **case.settings):
            yield from gpu_report.as_findings(f"selftest/{name}", like, step)
            yield from ({"line": line} for row in step for line in gpu_report.as_lines(row))
        return
    with ExitStack() as stack:
        if case.choice:
            from blockwright.gpu.tuned import force_choice

            stack.enter_context(force_choice(RULE._replace(**case.choice)))  # type: ignore[arg-type]
        error = function(like, **case.settings)
    place = str(like.device)
    yield Result(f"selftest/error/{case.name}", "", [error], device=place, better="neither")
    yield {"line": f"{case.name}: right, with a relative error of {error:.1e}"}


def _errors_that_skip(case: Case) -> tuple[type[Exception], ...]:
    """A library may be missing, and the tuner passes over a tile that does not fit this GPU."""
    if not case.choice:
        return (ImportError,)
    from triton.runtime.errors import OutOfResources

    return ImportError, OutOfResources


def run(job: BenchmarkJob) -> Iterator[Finding | dict[str, Any]]:
    """Any other error ends the process, since it may have left the GPU unusable."""
    device = gpu_timing.select_device(job.device)[0]
    # Some images turn TF32 on, which the tolerance for float32 does not allow for.
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    for number, case in enumerate(map(Case._make, job["cases"])):
        try:
            Path(job["claims"], str(number)).touch(exist_ok=False)
        except FileExistsError:  # another worker has it
            continue
        yield {"started": number}
        torch.manual_seed(0)
        try:
            yield from _run_case(
                case, torch.empty(0, device=device, dtype=getattr(torch, case.dtype))
            )
        except WrongResultError as error:
            yield Problem(case.name, "wrong", str(error), device=job.device)
        except _errors_that_skip(case) as error:
            yield Problem(case.name, "skipped", first_line(error), device=job.device)
        yield {"ended": case.name}
        if device.type == "cuda":
            torch.cuda.empty_cache()  # other workers need the memory
