"""Settings in TOML files."""

import tomllib
from pathlib import Path
from typing import Any

from blockwright.core.errors import FormatError
from blockwright.formats.tables import read_text

_LARGEST_FILE = 2**20


def read(path: Path) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > _LARGEST_FILE:
        raise FormatError(f"{path} is over the limit of {_LARGEST_FILE} bytes")
    try:
        return tomllib.loads(read_text(path, None))
    except (ValueError, RecursionError) as error:
        cause = str(error).removeprefix(f"{path}, ").removeprefix(f"{path} ").partition("; ")[0]
        raise FormatError(f"{path} is not TOML in UTF-8: {cause}") from None
