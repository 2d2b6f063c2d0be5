"""A kernel's tile and schedule as a TOML file that people edit."""

import codecs
import json
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from blockwright.core.errors import FormatError
from blockwright.cpu.attention.tiles import AttentionTile
from blockwright.cpu.common.tiles import DenseTile
from blockwright.cpu.dense.tiles import GemvTile
from blockwright.cpu.sparse.tiles import BatchTile, ForwardTile, MatvecTile, SampledTile

Tile = TypeVar("Tile")
Setting = tuple[Sequence[int], str]

_LARGEST_FILE = 64 << 10
_MOST_HEIGHTS = 4
_MOST_UNROLLED_FMAS = 4096  # beyond this, compiling takes many seconds
_SWITCH = (False, True)
_VECTORS: Setting = range(1, 9), "vectors of sums in each row"
_UNROLL: Setting = range(1, 33), "steps of the sum in each turn of the inner loop"
_COLUMNS: Setting = range(1, 33), "columns of the weight in a tile"


def _settings(tile: object) -> dict[str, Setting]:
    """What may be edited: its allowed values and its meaning."""
    settings: dict[str, Setting] = {}
    if isinstance(tile, ForwardTile):
        heights = range(1, 33), "the tile heights, in rows, that a batch is cut into"
        settings = {"heights": heights, "vectors": _VECTORS, "unroll": _UNROLL}
    elif isinstance(tile, MatvecTile):
        settings = {"ways": (range(1, 17), "sets of sums that take turns"), "unroll": _UNROLL}
    elif isinstance(tile, BatchTile):
        vectors = range(1, 9), "vectors along the batch"
        settings = {"columns": _COLUMNS, "vectors": vectors, "unroll": _UNROLL}
    elif isinstance(tile, SampledTile):
        settings = {
            "columns": _COLUMNS,
            "height": ((16, 32, 48, 64), "rows in each turn of the inner loop"),
        }
        if not tile.along_batch:
            settings["width"] = range(tile.lanes, 9 * tile.lanes, tile.lanes), "outputs in a tile"
    elif isinstance(tile, DenseTile):
        settings = {
            "height": (range(1, 17), "rows in a tile"),
            "vectors": _VECTORS,
            "unroll": ((1, 2, 4, 8, 16), _UNROLL[1]),
            "copies": (_SWITCH, "copy the streamed rows, even where they could be read in place"),
        }
    elif isinstance(tile, AttentionTile):
        settings = {
            "height": (range(1, 17), "keys or features in a tile"),
            "vectors": (range(1, min(32 // tile.lanes, 8) + 1), "vectors along the queries"),
            "unroll": ((1, 2, 4, 8, 16), _UNROLL[1]),
        }
    elif isinstance(tile, GemvTile):
        settings = {"streams": (range(1, 17), "rows read side by side"), "vectors": _VECTORS}
    return settings | {"prefetch": (_SWITCH, "use prefetch instructions")}


def to_text(tile: object) -> str:
    lines = (
        f"{name} = {json.dumps(getattr(tile, name))}  # {meaning}\n"
        for name, (_, meaning) in _settings(tile).items()
    )
    return "".join(lines)


def _parse(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(_LARGEST_FILE + 1)
    if len(data) > _LARGEST_FILE:
        raise FormatError(f"{path} is over {_LARGEST_FILE} bytes, too long for a schedule")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only comments can hold anything but ASCII, so their encoding does not matter.
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    try:
        return tomllib.loads("\n".join(text.replace("\xa0", " ").splitlines()))
    except (tomllib.TOMLDecodeError, RecursionError, ValueError) as error:
        raise FormatError(f"{path} is not valid TOML: {error}") from None


def _check_setting(path: Path, name: str, value: Any, allowed: Sequence[int]) -> Any:
    is_list = name == "heights"
    values = value if is_list and isinstance(value, list) else [value]
    value_type = type(allowed[0])
    if not 1 <= len(values) <= _MOST_HEIGHTS or any(
        type(v) is not value_type or v not in allowed for v in values
    ):
        needed = f"one of {', '.join(map(json.dumps, allowed))}"
        if isinstance(allowed, range) and allowed.step == 1:
            needed = f"from {allowed[0]} to {allowed[-1]}"
        needed = f"up to {_MOST_HEIGHTS} whole numbers, each {needed}" if is_list else needed
        raise FormatError(f"{path}: {name} must be {needed}, got {value!r}")
    return tuple(sorted(set(values))) if is_list else value


def _can_pair(tile: ForwardTile | SampledTile) -> bool:
    heights = tile.heights if isinstance(tile, ForwardTile) else (tile.height,)
    is_short = isinstance(tile, ForwardTile) and tile.vectors == 2 and tile.height <= 12
    return (tile.width == tile.lanes or is_short) and not any(height % 2 for height in heights)


def apply_schedule(tile: Tile, path: Path) -> Tile:
    """`tile` with the settings that the file gives."""
    settings, changes = _settings(tile), _parse(path)
    for name, value in changes.items():
        if name not in settings:
            raise FormatError(f"{path}: this kernel has no {name!r}; it has {', '.join(settings)}")
        changes[name] = _check_setting(path, name, value, settings[name][0])
    result: Any = replace(tile, **changes)  # type: ignore[type-var]
    if isinstance(result, ForwardTile | SampledTile):
        result = replace(result, paired=result.paired and _can_pair(result))
    if isinstance(result, ForwardTile | BatchTile):
        rows = sum(result.heights) if isinstance(result, ForwardTile) else result.columns
        if (fmas := rows * result.vectors * result.unroll) > _MOST_UNROLLED_FMAS:
            raise FormatError(f"{path} unrolls {fmas} FMAs; the limit is {_MOST_UNROLLED_FMAS}")
    return result  # type: ignore[no-any-return]
