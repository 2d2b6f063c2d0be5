"""Reading the sizes, shares and durations that commands take."""

import re
from contextlib import suppress

from blockwright.core.units import parse_quantity
from blockwright.layout.geometry import as_block

_OPS = ("NN", "NT", "TN", "TT")


def parse_sizes(text: str, option: str, example: str) -> tuple[int, ...]:
    """As many positive sizes, joined by x, as `example` has. A single size stands for all."""
    parts, count = text.strip().lower().split("x"), example.count("x") + 1
    if len(parts) not in (1, count) or not all(
        re.fullmatch("0*[1-9][0-9]{0,17}", part) for part in parts
    ):
        raise ValueError(f"{option} takes a size such as {example}, got {text!r}")
    return tuple(map(int, parts)) * (count // len(parts))


def parse_block(text: str) -> tuple[int, int]:
    return as_block(parse_sizes(text, "--block", "16x1"))


def parse_share(text: str, option: str) -> float:
    """A fraction or a percentage, from 0 and below 1."""
    try:
        value = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        value = -1
    if not 0 <= value < 1:
        raise ValueError(f"{option} must be in [0, 1), such as 0.5 or 50%, got {text!r}")
    return value


def parse_duration(text: str, option: str) -> float:
    """In seconds."""
    part = r"(\d{1,9}(?:\.\d+)?) *(h|m|s)(?:ours?|rs?|in(?:utes?|s)?|ec(?:onds?|s)?)? *"
    if not re.fullmatch(f"(?:{part})+", given := text.strip().lower()):
        raise ValueError(
            f"{option} takes a time with its unit, such as 90s, 30m or 1h30m, got {text!r}"
        )
    seconds = {"h": 3600, "m": 60, "s": 1}
    return sum(float(count) * seconds[unit] for count, unit in re.findall(part, given))


def parse_bytes(text: str, option: str) -> int:
    with suppress(ValueError):
        count, unit = parse_quantity(text)
        if unit == "B" and count >= 1:
            return int(count)
    raise ValueError(f"{option} takes a size with its unit, such as 500kB or 2MiB, got {text!r}")


def parse_op(text: str) -> str:
    if text.upper() not in _OPS:
        raise ValueError(f"an op must be one of {', '.join(_OPS)}, got {text!r}")
    return text.upper()


def parse_gemm_shape(text: str, option: str) -> tuple[int, int, int, str]:
    """MxNxK, with an optional :OP."""
    dimensions, _, transposes = text.partition(":")
    m, n, k = parse_sizes(dimensions, option, "16x3072x768")
    return m, n, k, parse_op(transposes or "NN")


def parse_named_size(text: str) -> tuple[str, int]:
    name, _, number = text.rpartition("=")
    if not (name and number.isdecimal() and int(number)):
        raise ValueError(f"--size must be like height=224, got {text!r}")
    return name, int(number)
