"""A kernel's machine code on Bochs's Sapphire Rapids, with no operating system."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from blockwright.jit import compiler, kernel, target
from blockwright.jit.call import encode_constant

_AVX512 = target.BASELINES["avx512"]
SAPPHIRE_RAPIDS = replace(
    _AVX512,
    cpu="sapphirerapids",
    features=_AVX512.features + ",+avx512vnni,+avx512bf16,+amx-tile,+amx-int8,+amx-bf16",
)

# The first two are also in bare_metal.S.
_PAGES, _PLAN, _CODE, _ARRAYS, _END = 0x100000, 0x110000, 0x120000, 0x200000, 0x800000
_PAGE, _WRITABLE = 4096, 3
# Bochs loads an image properly only within one block of its memory.
_SETTINGS = f"""
cpu: model=sapphire_rapids, ips=1000000, reset_on_triple_fault=0
memory: guest={_END >> 20}, host={_END >> 20}, block_size={_END >> 10}
romimage: file=rom
optramimage1: file=ram, address={_PAGES:#x}
com1: enabled=1, mode=file, dev=result
display_library: term
sound: driver=dummy
speaker: enabled=0
panic: action=fatal
log: log
"""


def require_emulator():
    if not (root := os.environ.get("BLOCKWRIGHT_TEST_BOCHS_ROOT")):
        pytest.skip("BLOCKWRIGHT_TEST_BOCHS_ROOT is not set; see tests/fetch_bochs.sh")
    return Path(root).resolve()


def _link(source, address, name, folder):
    options = f"-Wl,-Ttext={address:#x},-e{address:#x},--oformat=binary,--build-id=none"
    command = ["gcc", "-nostdlib", "-static", options, source, "-o", name]
    subprocess.run(command, cwd=folder, check=True)
    return (folder / name).read_bytes()


def _lay_out_memory(code, call, y):
    """Each array ends at a page that is not mapped."""
    memory, pages = np.zeros(_END, "B"), np.arange(0, _END, _PAGE) | _WRITABLE

    def write(address, array):
        memory[address : address + array.nbytes] = np.frombuffer(array.tobytes(), "B")

    words, end = [], _ARRAYS
    for argument in call.arguments:
        if not isinstance(argument, np.ndarray):
            words.append(encode_constant(argument))
            continue
        end += -(-argument.nbytes // _PAGE) * _PAGE
        words.append(end - argument.nbytes)
        write(words[-1], argument)
        pages[end // _PAGE] = 0
        end += _PAGE
        if argument is y:
            result = words[-1]
    write(_PLAN, np.int64([_CODE, _PLAN + 40, call.header.tasks, result, y.nbytes, *words]))
    write(_CODE, np.frombuffer(code, "B"))
    for level, count in enumerate((1, 1, pages.nbytes // _PAGE)):
        table = _PAGES + level * _PAGE
        write(table, table + np.arange(1, count + 1) * _PAGE | _WRITABLE)
    write(_PAGES + 3 * _PAGE, pages)
    return memory[_PAGES:end]


def run(generator, call, y, folder):
    """What the call's tasks write to `y`, one after another."""
    root, build = require_emulator(), SAPPHIRE_RAPIDS
    (folder / "k.o").write_bytes(compiler.to_object(kernel.generate(generator, build), build))
    _link(Path(__file__).with_name("cpu") / "bare_metal.S", 0, "rom", folder)
    _lay_out_memory(_link("k.o", _CODE, "code", folder), call, y).tofile(folder / "ram")
    vga = f"vgaromimage: file={root}/usr/share/vgabios/vgabios.bin"
    (folder / "settings").write_text(f"{_SETTINGS}{vga}\n")
    (folder / "result").write_bytes(b"")
    libraries = root / "usr/lib/x86_64-linux-gnu"
    loader = libraries / "ld-linux-x86-64.so.2", "--library-path"
    done = subprocess.run(
        [
            *loader,
            f"{libraries}:{libraries}/pulseaudio",
            root / "usr/bin/bochs-bin",
            "-q",
            "-f",
            "settings",
        ],
        cwd=folder,
        env={"LTDL_LIBRARY_PATH": str(libraries / "bochs/plugins"), "TERM": "vt100"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=120,
    )
    result = (folder / "result").read_bytes()
    assert len(result) == y.nbytes, done.stderr.decode() + (folder / "log").read_text()[-3000:]
    return np.frombuffer(result, y.dtype).reshape(y.shape)
