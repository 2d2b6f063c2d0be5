"""AArch64 under qemu."""

import ctypes
import functools
import shutil
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import llvmlite.binding as llvm
import pytest

from blockwright.jit import target

_PRINT_AUXILIARY_VALUE = """
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>
int main(int count, char **words) { printf("%lu", getauxval(atol(words[1]))); }
"""


def require_tools():
    if not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")):
        pytest.skip("qemu or the cross compiler is not installed; .ci/run shows the packages")


def detect_host(platform, libc, cpu_name="generic"):
    """What `target.host` finds on an Arm system with this C library, where LLVM reports nothing."""
    triple = {"linux": "aarch64-unknown-linux-gnu", "darwin": "arm64-apple-darwin23.0.0"}[platform]
    with (
        mock.patch.object(sys, "platform", platform),
        mock.patch.object(ctypes, "CDLL", return_value=libc),
        mock.patch.multiple(
            llvm,
            get_process_triple=lambda: triple,
            get_host_cpu_name=lambda: cpu_name,
            get_host_cpu_features=llvm.FeatureMap,
        ),
    ):
        return target.host.__wrapped__()


@functools.cache
def detect_emulated_host(cpu):
    """Its questions to Linux are answered by a process on that emulated CPU."""
    require_tools()
    with tempfile.TemporaryDirectory() as folder:
        run = functools.partial(subprocess.check_output, cwd=folder, text=True)
        run(["aarch64-linux-gnu-gcc", "-static", "-xc", "-"], input=_PRINT_AUXILIARY_VALUE)

        def getauxval(key):
            return int(run(["qemu-aarch64", "-cpu", cpu, "a.out", str(key.value)]))

        return detect_host("linux", SimpleNamespace(getauxval=getauxval))
