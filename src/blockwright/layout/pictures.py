"""A layout or a mask as text, PNG or SVG.

A picture is made of cells. A cell is one block if they all fit, and otherwise a patch of
blocks, shaded by the share of them that are present. A cell with any block is never blank.
"""

import os
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockwright.core.arguments import as_int
from blockwright.core.files import PathLike, write_bytes
from blockwright.core.integers import ceil_div
from blockwright.layout.geometry import Indices, Pair

DEFAULT_SIZE = 512
_MAX_SIZE = 4096
_MAX_WIDTH = 1024
_MAX_SVG_CELLS = 256  # along a side; keeps the busiest drawing near 1 MB
_MAX_ASPECT = 16  # a thinner matrix is drawn fatter than it is, to stay visible

_GLYPHS = "·░▒▓█"
# The first colour is for empty cells. The second stands well apart from it, so that they show.
_PALETTE = np.vstack(
    [(244, 244, 244), np.linspace((176, 200, 228), (16, 56, 112), 15).round()]
).astype(np.uint8)


class BlockPicture(NamedTuple):
    """What is drawn: a layout's blocks."""

    shape: Pair
    grid: Pair
    row_starts: Indices
    block_cols: Indices
    title: str
    partial: NDArray[np.bool_] | None = None
    """Which blocks count as half present."""


def to_text(picture: BlockPicture, width: int) -> str:
    # A character is about twice as tall as it is wide, so a cell takes two.
    cells = _cells(picture, as_int(width, "width", 2, _MAX_WIDTH) // 2)
    shades = _shades(picture, cells, len(_GLYPHS))
    return "\n".join("".join(2 * _GLYPHS[shade] for shade in line) for line in shades.tolist())


def to_png(picture: BlockPicture, size: int) -> bytes:
    shades = _shades(picture, _cells(picture, size), len(_PALETTE))
    height, width = np.maximum(_fit(picture, size), shades.shape).tolist()
    lines = np.zeros((height, 1 + width), np.uint8)  # a line's first byte names its filter: none
    lines[:, 1:] = shades[np.arange(height) * shades.shape[0] // height][
        :, np.arange(width) * shades.shape[1] // width
    ]
    bit_depth, indexed_colour = 8, 3
    chunks = {
        b"IHDR": struct.pack(">IIBBxxx", width, height, bit_depth, indexed_colour),
        b"PLTE": _PALETTE.tobytes(),
        b"IDAT": zlib.compress(lines.tobytes()),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + tag + data + struct.pack(">I", zlib.crc32(tag + data))
        for tag, data in chunks.items()
    )


def to_svg(picture: BlockPicture, size: int) -> bytes:
    shades = _shades(picture, _cells(picture, min(size, _MAX_SVG_CELLS)), len(_PALETTE))
    rows, cols = shades.shape
    height, width = _fit(picture, size)
    colours = [f"#{colour.tobytes().hex()}" for colour in _PALETTE]
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {cols} {rows}" preserveAspectRatio="none" shape-rendering="crispEdges">',
        f"<title>{picture.title}</title>",
        f'<rect width="{cols}" height="{rows}" fill="{colours[0]}"/>',
    ]
    for shade in np.unique(shades[shades > 0]):
        # Runs of this shade begin and end where it changes, so the changes come in pairs.
        changes = np.argwhere(np.diff(shades == shade, prepend=False, append=False))
        runs = changes.reshape(-1, 4).tolist()
        path = "".join(f"M{left} {y}H{right}v1H{left}" for y, left, _, right in runs)
        parts.append(f'<path fill="{colours[shade]}" d="{path}"/>')
    return "\n".join([*parts, "</svg>\n"]).encode()


def save(picture: BlockPicture, path: PathLike, size: int) -> None:
    draw = {".png": to_png, ".svg": to_svg}.get(Path(path).suffix.lower())
    if draw is None:
        raise ValueError(f"a picture's name must end in .png or .svg, got {os.fspath(path)!r}")
    write_bytes(path, draw(picture, as_int(size, "size", 1, _MAX_SIZE)))


def _fit(picture: BlockPicture, size: int) -> Pair:
    """A (height, width) in the matrix's proportions, whose longer side is `size`."""
    longer = max(*picture.shape, 1)
    height, width = (
        max(ceil_div(side * size, longer), ceil_div(size, _MAX_ASPECT)) for side in picture.shape
    )
    return height, width


def _cells(picture: BlockPicture, limit: int) -> Pair:
    """The rows and columns of cells, neither above `limit`. An empty matrix gets blank ones."""
    rows, cols = picture.grid
    if max(rows, cols) > limit:
        height, width = _fit(picture, limit)
        rows, cols = min(rows, height), min(cols, width)
    return max(rows, 1), max(cols, 1)


def _shades(picture: BlockPicture, cells: Pair, levels: int) -> NDArray[np.uint8]:
    """Each cell's shade: 0 if it is empty, `levels - 1` if it is full, and otherwise between."""
    shades = np.zeros(cells, np.uint8)
    if len(picture.block_cols) == 0:
        return shades
    row_bounds, col_bounds = (
        np.arange(count + 1) * side // count
        for count, side in zip(cells, picture.grid, strict=True)
    )
    starts, widths = picture.row_starts[row_bounds], np.diff(col_bounds)
    for line, height in enumerate(np.diff(row_bounds)):
        blocks = slice(starts[line], starts[line + 1])
        places = np.searchsorted(col_bounds, picture.block_cols[blocks], side="right") - 1
        halves = 2 * np.bincount(places, minlength=cells[1])
        if picture.partial is not None:
            halves -= np.bincount(places[picture.partial[blocks]], minlength=cells[1])
        shades[line] = np.where(halves == 0, 0, 1 + halves * (levels - 2) // (2 * height * widths))
    return shades
