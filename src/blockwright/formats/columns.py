"""Users' own columns, such as ids, in files that hold only some kinds of value."""

import json
import re
from typing import Any

import numpy as np


def as_text(value: Any) -> str:
    """What is not text becomes its JSON, and a missing value nothing."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def is_int64(value: Any) -> bool:
    return type(value) is int and -(2**63) <= value < 2**63


def from_json_bytes(tensor: np.ndarray) -> Any:
    """The list or object whose JSON it holds, or None if it is any other tensor."""
    if tensor.dtype != np.uint8 or tensor.ndim != 1 or tensor[:1].tobytes() not in (b"[", b"{"):
        return None
    try:
        return json.loads(tensor.tobytes())
    except (ValueError, RecursionError):
        return None


def escape_formula(text: str) -> str:
    """A leading quote keeps a spreadsheet from running it. A negative number needs none."""
    is_formula = re.match(r"[\t\r]|\s*[-=+@]", text) and not re.fullmatch(r"-\d+(\.\d+)?", text)
    return f"'{text}" if is_formula else text
