"""LLVM, through llvmlite. The GPU kernels do without it, as on a bare PyTorch image."""

from typing import Any, NoReturn

from blockwright.core.errors import MissingExtraError


class _MissingBinding:
    def __getattr__(self, name: str) -> NoReturn:
        raise MissingExtraError("the CPU kernels need llvmlite, which is not installed")


llvm: Any
# Now and not on first use, when a fork could inherit the import's lock.
try:
    import llvmlite.binding as llvm  # type: ignore[no-redef]

    LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))
except ModuleNotFoundError:
    llvm, LLVM_VERSION = _MissingBinding(), ""
