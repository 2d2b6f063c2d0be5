"""The one place where seconds, bytes and FLOPs become text, and where such text is read."""

import re
from collections.abc import Sequence

_DECIMAL = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1.0, "")]
_BINARY = [(2.0**40, "Ti"), (2.0**30, "Gi"), (2.0**20, "Mi"), (2.0**10, "Ki"), (1.0, "")]
_FRACTIONS = [(1.0, ""), (1e-3, "m"), (1e-6, "u"), (1e-9, "n")]
_PREFIXED = ("FLOP/s", "IOPS", "Hz", "W")


def _prefix_of(value: float, prefixes: Sequence[tuple[float, str]]) -> tuple[float, str]:
    # 0.9995 of a unit rounds up to it at three digits.
    return next((p for p in prefixes if abs(value) >= 0.9995 * p[0]), prefixes[-1])


def _format_scaled(value: float, prefixes: Sequence[tuple[float, str]], unit: str) -> str:
    if value == 0:
        return f"0 {unit}"
    divisor, prefix = _prefix_of(value, prefixes)
    scaled = value / divisor
    digits = f"{scaled:.3g}" if abs(scaled) < 999.5 else f"{scaled:.0f}"
    return f"{digits} {prefix}{unit}"


def format_seconds(seconds: float) -> str:
    return _format_scaled(seconds, _FRACTIONS, "s")


def format_bytes(count: float, *, binary: bool = False) -> str:
    return _format_scaled(count, _BINARY if binary else _DECIMAL, "B")


def format_flop_rate(flops_per_second: float) -> str:
    return _format_scaled(flops_per_second, _DECIMAL, "FLOP/s")


def _prefixes(unit: str, binary: bool) -> Sequence[tuple[float, str]]:
    if unit == "s":
        return _FRACTIONS
    if unit in ("B", "B/s"):
        return _BINARY if binary else _DECIMAL
    return _DECIMAL if unit in _PREFIXED else [(1.0, "")]


def format_quantity(value: float, unit: str, *, binary: bool = False) -> str:
    """`value` is in base units. `binary` applies to bytes alone."""
    return _format_scaled(value, _prefixes(unit, binary), unit).rstrip()


def scale_of(label: str) -> tuple[float, str]:
    """What one of a unit such as GiB/s is worth, and in which base unit."""
    if label not in _LABELS:
        raise ValueError(f"{label!r} is not a known unit, such as us, MB, GiB/s or TFLOP/s")
    return _LABELS[label]


def parse_quantity(text: str) -> tuple[float, str]:
    """Text such as "1.5 GB/s", in its base unit."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?(?:[eE][-+]?\d{1,2})?) *(\S+)", text.strip())
    if not match or match[2][0] in "0123456789.,":
        raise ValueError(f"{text!r} is not a number with its unit, such as '1.5 GB/s'")
    scale, unit = scale_of(match[2])
    return float(match[1]) * scale, unit


_LABELS = {
    prefix + unit: (divisor, unit)
    for unit in ("s", "B", "B/s", *_PREFIXED, "tokens/s", "records/s", "requests/s")
    for binary in (False, True)
    for divisor, prefix in _prefixes(unit, binary)
} | {"\N{MICRO SIGN}s": (1e-6, "s"), "TFLOPS": (1e12, "FLOP/s"), "GFLOPS": (1e9, "FLOP/s")}
