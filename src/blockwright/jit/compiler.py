"""From IR to machine code, and from machine code to an address that can be called."""

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from blockwright.jit.binding import llvm
from blockwright.jit.target import Target

_library_numbers = count()
_scheduling = threading.Lock()


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _target_machine(target: Target) -> Any:
    _initialise()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


def _optimise(ir: str, machine: Any) -> Any:
    module = llvm.parse_assembly(ir, llvm.create_context())
    module.data_layout = str(machine.target_data)
    module.verify()
    # Kernels arrive vectorised and unrolled. LLVM's full pipeline would only take longer.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_new_gvn_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@contextmanager
def _in_source_order() -> Iterator[None]:
    """Keep each kernel's own order of instructions.

    Left alone, LLVM hoists loads and sinks FMAs until a full tile spills, at half the speed. The
    switches are process-wide, so they are put back for llvmlite's other users.
    """
    with _scheduling:
        _allow_reordering(False)
        try:
            yield
        finally:
            _allow_reordering(True)


def _allow_reordering(allowed: bool) -> None:
    llvm.set_option("blockwright", f"-enable-misched={allowed:d}")
    llvm.set_option("blockwright", f"-disable-machine-sink={not allowed:d}")


def to_object(ir: str, target: Target) -> bytes:
    machine = _target_machine(target)
    with _in_source_order():
        return bytes(machine.emit_object(_optimise(ir, machine)))


def to_assembly(ir: str, target: Target) -> str:
    machine = _target_machine(target)
    with _in_source_order():
        return str(machine.emit_assembly(_optimise(ir, machine)))


@functools.cache
def _linker() -> Any:
    # Setting up every target would read megabytes of the library, though all kernels are cached.
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # ORC raises on a bad object, where MCJIT would crash.
    # Its older linker maps code and constants apart, and aborts if they land 2 GB from each other.
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")


def require_executable_memory() -> None:
    """Raise an `OSError` where the system forbids generated code. LLVM's linker would abort."""
    try:
        llvm.check_jit_execution()
    except PermissionError as error:
        raise PermissionError(
            error.errno,
            "this process may not make memory executable, and Blockwright's CPU kernels are "
            "compiled in memory; allow that in the policy that forbids it, such as systemd's "
            "MemoryDenyWriteExecute, SELinux's execmem or a seccomp filter",
        ) from None


def link(machine_code: bytes, symbol: str) -> int:
    """Load an object for this CPU, and return the address of `symbol`."""
    # Each time, since a process can give up the right after it has started.
    require_executable_memory()
    library = llvm.JITLibraryBuilder().add_object_img(machine_code).export_symbol(symbol)
    tracker = library.link(_linker(), f"{symbol}.{next(_library_numbers)}")
    address = int(tracker[symbol])
    # Never unloaded, not even at exit: another thread may still be running it.
    tracker.detach()
    return address
