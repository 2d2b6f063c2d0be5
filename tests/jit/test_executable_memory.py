"""Each test's child process gives up its own right to make memory executable."""

import json
import platform
import sys
from pathlib import Path

import numpy as np
import processes
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's prctl")

PROGRAM = Path(__file__).parents[1] / "program/version_1_int8.bwx"
PRELUDE = """
import ctypes, struct, sys
import numpy as np
import blockwright as bw
from blockwright.cli import main

def prctl(*words):
    if ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (*words, 0, 0, 0, 0)[:5])):
        print("unsupported")
        sys.exit()

def deny_by_mdwe():
    prctl(65, 1)  # PR_SET_MDWE

def deny_by_seccomp():
    # As systemd does on older kernels: x86's mprotect with PROT_EXEC fails with EPERM.
    load, equals, has_bits, give = 0x20, 0x15, 0x45, 0x06
    steps = [(load, 0, 0, 0), (equals, 0, 3, 10), (load, 0, 0, 32), (has_bits, 0, 1, 4),
             (give, 0, 0, 0x50001), (give, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    prctl(38, 1)  # PR_SET_NO_NEW_PRIVS
    prctl(22, 2, ctypes.addressof(program))  # PR_SET_SECCOMP

def command(*arguments):
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as ended:
        print("status", ended.code, file=sys.stderr)
"""


def run(code):
    out, err = processes.run(PRELUDE + code)
    if out.endswith("unsupported\n"):
        pytest.skip("this kernel cannot deny executable memory in that way")
    return out, err


@pytest.mark.parametrize("deny", ["deny_by_mdwe", "deny_by_seccomp"])
def test_a_new_kernel_raises_and_those_already_loaded_still_run(deny):
    if deny == "deny_by_seccomp" and platform.machine() != "x86_64":
        pytest.skip("the filter has x86's system call numbers")
    out, err = run(f"""
x = np.ones((4, 4), "f")
bw.matmul(x, x)
{deny}()
for _ in range(2):
    try:
        bw.matmul(x.astype("d"), x.astype("d"))
    except PermissionError as error:
        print(error)
print(bw.matmul(x, x).sum())
""")
    assert out.count("may not make memory executable") == 2
    assert out.endswith("64.0\n")
    assert not err


def test_doctor_says_so_and_other_commands_end_in_one_message(tmp_path):
    np.save(tmp_path / "x.npy", np.load(PROGRAM.with_suffix(".npz"))["x"])
    out, err = run(f"""
deny_by_mdwe()
command("doctor")
command("run", {str(PROGRAM)!r}, {str(tmp_path / "x.npy")!r})
print("JSON:")
command("doctor", "--json")
""")
    table, facts = out.split("JSON:")
    assert "Execution     this process may not make memory executable" in table
    assert "MemoryDenyWriteExecute" in json.loads(facts)["execution_denied"]
    assert err.splitlines()[1::2] == ["status 1", "status 2", "status 1"]
    assert "this process may not make memory executable" in err.splitlines()[2]
