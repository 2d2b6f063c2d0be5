"""BLOCKWRIGHT_AUTOTUNE, which says whether searches start by themselves."""

import os


def autotunes(*, default: bool = False) -> bool:
    setting = os.environ.get("BLOCKWRIGHT_AUTOTUNE", "").strip()
    if setting not in ("", "0", "1"):
        raise ValueError(f"BLOCKWRIGHT_AUTOTUNE must be 0 or 1, got {setting!r}")
    return setting == "1" if setting else default
