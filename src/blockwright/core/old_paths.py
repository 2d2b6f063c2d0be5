"""Import paths that an earlier release wrote into pickles, and where each module is now.

A pickle names its classes and functions by module. So a module that holds one may move only if it
gets a row here, and the names in it that `tests/compatibility` unpickles must stay.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "blockwright.products": "blockwright.cpu.products",
    "blockwright.nn.hf_attention": "blockwright.nn.hf.attention",
    "blockwright.nn.saving": "blockwright.nn.io.saving",
}


class _OldPathImporter:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever stands in `sys.modules` once this has run.
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


def install() -> None:
    sys.meta_path.append(_OldPathImporter())
