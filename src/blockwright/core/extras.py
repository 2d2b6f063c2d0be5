"""Importing optional dependencies, with an error that says how to get them."""

import sys
from importlib import import_module
from types import ModuleType

from blockwright.core.errors import MissingExtraError


def install_advice(extra: str) -> str:
    """pip keeps the Blockwright that is installed, and adds only what the extra lists."""
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return f'add the [{extra}] extra with `{python} -m pip install "blockwright[{extra}]"`'


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, which the package's `extra` installs and `purpose` needs."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        raise MissingExtraError(
            f"{purpose} needs {package}, which is not installed; {install_advice(extra)}"
        ) from error
