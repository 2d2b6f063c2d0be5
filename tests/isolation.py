"""Running a program in a separate network namespace that has loopback alone."""

import functools
import subprocess
import sys

import pytest

_BRING_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""
# A namespace for process ids too, so that whatever it starts ends with it.
_OPTIONS = "--net", "--pid", "--kill-child", "--mount-proc"


@functools.cache
def _prefix():
    reason = "there is no unshare"
    for user in ((), ("--map-root-user",)):
        command = ["unshare", *user, *_OPTIONS, sys.executable, "-c", _BRING_UP]
        try:
            tried = subprocess.run([*command, "-c", ""], capture_output=True, text=True)
        except FileNotFoundError:
            break
        if not tried.returncode:
            return command
        reason = tried.stderr.strip()
    return reason


def run_python(*arguments, timeout=400):
    """Its standard output. It must succeed."""
    if isinstance(_prefix(), str):
        pytest.skip(f"no network namespace can be made: {_prefix()}")
    command = [*_prefix(), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
