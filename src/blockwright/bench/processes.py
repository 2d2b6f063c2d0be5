"""Measurements that need a separate process: first calls, and peak memory."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def in_new_process(function: Callable[..., Any], *arguments: Any, **environment: str) -> Any:
    """Call a module's function in a new process. Its arguments and result travel as JSON."""
    call = json.dumps([function.__module__, function.__name__, arguments])
    command = [sys.executable, "-m", __name__, call]
    process = subprocess.run(
        command, env=os.environ | environment, stdout=subprocess.PIPE, check=True
    )
    return json.loads(process.stdout)


def resident_bytes(*, peak: bool) -> int:
    """On Linux. Not from getrusage, whose peak starts from the parent's."""
    with open("/proc/self/status") as status:
        label = "VmHWM" if peak else "VmRSS"
        return next(1024 * int(line.split()[1]) for line in status if line.startswith(label))


if __name__ == "__main__":
    module, name, arguments = json.loads(sys.argv[1])
    print(json.dumps(getattr(import_module(module), name)(*arguments)))
