"""Readers for the values that a TOML file may give a benchmark. Each names what it refuses."""

import os
import re
from collections.abc import Callable
from typing import Any

from blockwright.core.units import parse_quantity
from blockwright.formats import options

SettingReader = Callable[[Any, str], Any]

_LONGEST_LIST = 1024


def count(least: int, most: int) -> SettingReader:
    def read(value: Any, name: str) -> int:
        if type(value) is not int or not least <= value <= most:
            raise ValueError(f"{name} must be a whole number from {least} to {most}, got {value!r}")
        return value

    return read


def byte_count(value: Any, name: str, least: int = 4) -> int:
    size, unit = value, "B"
    if isinstance(value, str):
        try:
            size, unit = parse_quantity(value)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    if type(size) not in (int, float) or unit != "B" or not least <= size <= 2**44:
        raise ValueError(
            f'{name} must be a size of {least} B to 16 TiB, as "64 MiB", got {value!r}'
        )
    return int(size)


def duration(value: Any, name: str) -> float:
    seconds = value if type(value) in (int, float) else options.parse_duration(str(value), name)
    if not 0.01 <= seconds <= 7 * 86_400:
        raise ValueError(f"{name} must be from 0.01 seconds to a week, got {value!r}")
    return float(seconds)


def share(value: Any, name: str) -> float:
    return options.parse_share(str(value), name)


def density(value: Any, name: str) -> float:
    fraction = 1.0 if str(value) in ("1", "1.0", "100%") else share(value, name)
    if not fraction:
        raise ValueError(f"{name} must be above 0")
    return fraction


def pair(value: Any, name: str) -> tuple[int, ...]:
    return options.parse_sizes(str(value), name, "16x1")


def product_shape(value: Any, name: str) -> tuple[int, ...]:
    return options.parse_sizes(str(value), name, "1024x2145x1024")


def token_lengths(value: Any, name: str) -> tuple[int, ...]:
    if not (match := re.fullmatch(r"([1-9]\d{0,6})/([1-9]\d{0,6})", str(value))):
        raise ValueError(f'{name} must be tokens in and out, as "128/1024", got {value!r}')
    return tuple(map(int, match.groups()))


def stride(value: Any, name: str) -> int:
    if (size := byte_count(value, name, 64)) % 64:
        raise ValueError(f"{name} must be a multiple of 64 bytes, got {value!r}")
    return size


def disk_pattern(value: Any, name: str) -> tuple[str, int]:
    pattern, _, size = text(value, name).partition(" ")
    if pattern not in ("read", "write", "randread", "randwrite"):
        raise ValueError(f'{name} must be as "read 1 MiB" or "randwrite 4 KiB", got {value!r}')
    return pattern, byte_count(size, name, 512)


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, got {value!r}")
    return value


def text(value: Any, name: str) -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise ValueError(f"{name} must be text, got {value!r}")
    return value


def folder(value: Any, name: str) -> str:
    return os.path.expanduser(text(value, name))


def one_of(*choices: str) -> SettingReader:
    def read(value: Any, name: str) -> str:
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
        return str(value)

    return read


def several(read_one: SettingReader) -> SettingReader:
    """One value stands for a list of it."""

    def read(value: Any, name: str) -> list[Any]:
        values = value if isinstance(value, list) else [value]
        if not 1 <= len(values) <= _LONGEST_LIST:
            raise ValueError(f"{name} must list from 1 to {_LONGEST_LIST} values")
        return list(dict.fromkeys(read_one(element, name) for element in values))

    return read
