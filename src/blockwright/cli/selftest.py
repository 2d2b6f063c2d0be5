"""`blockwright selftest`"""

import math
import time
from pathlib import Path
from typing import Annotated

from typer import Option

from blockwright.cli import gpu_options
from blockwright.cli.bench_output import BenchmarkOutput
from blockwright.cli.output import JsonFlag
from blockwright.core.errors import CheckFailedError
from blockwright.core.extras import require


def selftest(
    device: gpu_options.Device = "cpu",
    minutes: Annotated[float, Option(help="Stop after this long, and skip what is left.")] = 8,
    output: Annotated[
        Path, Option("--output", "-o", help="The .json, .csv or .md file for the results.")
    ] = Path("blockwright-selftest.json"),
    as_json: JsonFlag = False,
) -> None:
    """Check the kernels' values and gradients on this machine, and time them beside their peers.

    It needs no network. Each row is printed and saved as it comes, and a case that fails does not
    stop the rest. The exit status is 1 if a case is wrong or fails, or if no check ran.
    """
    if not 0 < minutes < math.inf:
        raise ValueError(f"--minutes must be above 0, got {minutes:g}")
    destination, deadline = BenchmarkOutput([output], as_json), time.monotonic() + 60 * minutes
    torch = require("torch", extra="torch", purpose="blockwright selftest")
    from blockwright.bench.kernels.gpu_report import describe_device
    from blockwright.bench.selftest.runner import Selftest, count_workers

    def on_row(line: str) -> None:
        destination.save_so_far(test.findings + test.list_unfinished("it has not ended", ""))
        destination.show([line])

    like = torch.empty(0) if device == "cpu" else gpu_options.require_gpu(device, None)
    test, cause = Selftest(str(like.device), on_row), ("the time ran out", "raise --minutes")
    try:
        on_row(f"Testing {describe_device(like)}")
        test.run(deadline - time.monotonic(), count_workers(like.device))
    except KeyboardInterrupt:
        cause = "the run was interrupted", "run it again"
        raise
    finally:
        unfinished = test.list_unfinished(*cause)
        skips = [f"{len(unfinished)} cases did not run, as {cause[0]}."] * bool(unfinished)
        lines = [
            "",
            *map(str, test.faults),
            test.summarise(),
            *skips,
            f"The results are in {output}",
        ]
        destination.deliver(test.findings + unfinished, lines)
    if test.faults or not test.passed_checks:
        why_none = "no check had time to run" if unfinished else "every check was skipped"
        raise CheckFailedError("the self-test failed" if test.faults else why_none)
