"""The one place where seconds, bytes and FLOPs become text."""

from collections.abc import Sequence

_DECIMAL = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1.0, "")]
_BINARY = [(2.0**40, "Ti"), (2.0**30, "Gi"), (2.0**20, "Mi"), (2.0**10, "Ki"), (1.0, "")]
_FRACTIONS = [(1.0, ""), (1e-3, "m"), (1e-6, "u"), (1e-9, "n")]


def _scaled(value: float, prefixes: Sequence[tuple[float, str]], unit: str) -> str:
    if value == 0:
        return f"0 {unit}"
    # 0.9995 of a unit rounds up to it at three digits.
    divisor, prefix = next((p for p in prefixes if abs(value) >= 0.9995 * p[0]), prefixes[-1])
    scaled = value / divisor
    digits = f"{scaled:.3g}" if abs(scaled) < 999.5 else f"{scaled:.0f}"
    return f"{digits} {prefix}{unit}"


def format_seconds(seconds: float) -> str:
    return _scaled(seconds, _FRACTIONS, "s")


def format_bytes(count: float, *, binary: bool = False) -> str:
    return _scaled(count, _BINARY if binary else _DECIMAL, "B")


def format_bandwidth(bytes_per_second: float, *, binary: bool = False) -> str:
    return format_bytes(bytes_per_second, binary=binary) + "/s"


def format_flop_rate(flops_per_second: float) -> str:
    return _scaled(flops_per_second, _DECIMAL, "FLOP/s")
