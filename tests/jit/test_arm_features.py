import ctypes
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import emulation
import pytest

import blockwright as bw
from blockwright.cpu.integer import dots, tiles
from blockwright.cpu.integer.product import IntegerForward
from blockwright.cpu.sparse.arguments import SparseSpec
from blockwright.jit import cache, listing
from blockwright.jit.scalars import f32, q8

CPUS = {"cortex-a53": "portable", "cortex-a72": "portable", "neoverse-n1": "sdot", "max": "sdot"}


def uses_sdot(build):
    product = IntegerForward(SparseSpec(f32, 16, 4, storage=q8), None, tiles.tile(build, 16, 1))
    return "\tsdot" in listing.assembly(product, build)


@pytest.mark.parametrize("cpu", CPUS)
def test_linux_says_which_cpus_have_sdot(cpu):
    host = emulation.detect_emulated_host(cpu)
    assert (host.isa, host.dot_product) == ("neon", CPUS[cpu])


@pytest.mark.parametrize("cpu", CPUS)
def test_linux_says_which_cpus_have_smmla(cpu):
    host = emulation.detect_emulated_host(cpu)
    assert dots.matrix_instruction(host) == ("smmla" if cpu == "max" else None)


def test_machines_that_share_a_cache_do_not_share_kernels():
    hosts = map(emulation.detect_emulated_host, ("cortex-a53", "neoverse-n1"))
    assert len({cache.entry_name("kernel_neon", "", host) for host in hosts}) == 2


@pytest.mark.parametrize("cpu_name", ["neoverse-n1", "neoverse-v2"])
def test_what_the_system_hides_is_not_used_whatever_the_cpu_is_called(cpu_name):
    libc = SimpleNamespace(getauxval=lambda key: 0b11)
    assert not uses_sdot(emulation.detect_host("linux", libc, cpu_name))


@pytest.mark.parametrize(("answer", "expected"), [(1, True), (0, False), (None, False)])
def test_macos_is_asked_through_sysctl(answer, expected):
    pointers = ctypes.POINTER(ctypes.c_int), ctypes.POINTER(ctypes.c_size_t), ctypes.c_void_p

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *pointers, ctypes.c_size_t)
    def sysctlbyname(name, value, size, new_value, new_size):
        if answer is None or (name, size[0]) != (b"hw.optional.arm.FEAT_DotProd", 4):
            return -1
        value[0] = answer
        return 0

    host = emulation.detect_host("darwin", SimpleNamespace(sysctlbyname=sysctlbyname), "apple-m1")
    assert (host.isa, uses_sdot(host)) == ("neon", expected)


RUN_STORED_PROGRAM = """
import numpy as np
import blockwright as bw
from blockwright.jit import target

known = np.load("version_1_int8.npz")
found = bw.runtime.load("version_1_int8.bwx")(known["x"])
np.testing.assert_allclose(found["output_0"], known["y"], atol=0.01)
print(target.host().isa, target.host().dot_product)
"""


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["cortex-a53", "neoverse-n1"])
def test_an_arm_python_detects_sdot_and_runs_an_int8_program(cpu):
    """Nothing is mocked: Python, LLVM and the kernels are all AArch64's."""
    emulation.require_tools()
    if not (root := os.environ.get("BLOCKWRIGHT_TEST_ARM_ROOT")):
        pytest.skip("BLOCKWRIGHT_TEST_ARM_ROOT is not set; see tests/fetch_arm_python.sh")
    root = Path(root).resolve()
    done = subprocess.run(
        ["qemu-aarch64", "-L", root, "-cpu", cpu, root / "usr/bin/python3", "-"],
        input=RUN_STORED_PROGRAM,
        cwd=Path(__file__).parents[1] / "program",
        env=os.environ | {"PYTHONPATH": str(Path(bw.__file__).parents[1]), "BLOCKWRIGHT_ISA": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stdout) == (0, f"neon {CPUS[cpu]}\n"), done.stderr
