"""Decoding pictures with Pillow: upright, opaque, and in RGB or grey."""

import io
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blockwright.core.errors import FormatError
from blockwright.core.extras import require

MOST_PIXELS = 80_000_000
"""Below the size at which Pillow itself warns."""
ENDINGS = ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"

# Of Pillow's other formats, one runs Ghostscript, and some have no signature.
_FORMATS = "JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF"
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|BM....\0\0\0\0|GIF8[79]a|II\*\0|MM\0\*|....ftypavi",
    re.DOTALL,
)


class Picture(NamedTuple):
    name: str
    """As an error gives it."""
    source: Any
    """A path, a file's bytes, a PIL image, or an array of pixels from 0 to 255."""


def has_signature(data: bytes) -> bool:
    return _SIGNATURE.match(data) is not None


def is_picture(given: Any) -> bool:
    """Whether it stands for one picture or a folder, and not for a list of them."""
    if isinstance(given, np.ndarray):
        return given.ndim in (2, 3)
    return isinstance(given, str | bytes | bytearray | os.PathLike) or hasattr(given, "getexif")


def check_pixel_count(width: int, height: int, what: str = "it has") -> None:
    if not width * height:
        raise ValueError(f"{what} no pixels")
    if width * height > MOST_PIXELS:
        raise ValueError(f"{what} {width:,} x {height:,} pixels, and the limit is {MOST_PIXELS:,}")


def _from_array(pillow: Any, pixels: np.ndarray) -> Any:
    if pixels.dtype.kind not in "iu" or not pixels.size or pixels.min() < 0 or pixels.max() > 255:
        raise ValueError("an array of pixels must hold integers from 0 to 255")
    if pixels.ndim == 3:
        axes = [axis for axis in (0, 2) if pixels.shape[axis] in (1, 3, 4)]
        if len(axes) != 1:
            raise ValueError(f"it is not clear which axis of {list(pixels.shape)} has the colours")
        pixels = np.moveaxis(pixels, axes[0], 2)
        pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels
    return pillow.fromarray(pixels.astype(np.uint8))


def _open(pillow: Any, source: Any) -> Any:
    """Only its header is read."""
    if isinstance(source, np.ndarray):
        return _from_array(pillow, source)
    if isinstance(source, bytes | bytearray):
        source = io.BytesIO(source)
    elif not isinstance(source, Path):
        return source
    try:
        return pillow.open(source, formats=_FORMATS)
    except pillow.UnidentifiedImageError:
        raise ValueError(f"it is no {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]} picture") from None
    except pillow.DecompressionBombError:
        raise ValueError(f"it has more pixels than the limit of {MOST_PIXELS:,}") from None


def _flatten(pillow: Any, image: Any, mode: str) -> Any:
    if image.mode.startswith("I;16"):  # `convert` would clip these at 255
        image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its pixels are 32-bit numbers, whose range is not known")
    if image.has_transparency_data:
        white = pillow.new("RGBA", image.size, "white")
        image = pillow.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)


def decode(picture: Picture, mode: str) -> Any:
    """A new PIL image in this mode. What is transparent shows white."""
    pillow = require("PIL.Image", extra="image", purpose="reading pictures")
    from PIL import ImageOps

    image = None
    try:
        image = _open(pillow, picture.source)
        check_pixel_count(*image.size)
        return _flatten(pillow, ImageOps.exif_transpose(image), mode)
    except Exception as error:  # Pillow's decoders raise a dozen kinds
        if isinstance(error, OSError) and error.filename:
            raise
        raise FormatError(f"cannot read the picture {picture.name}: {error}") from None
    finally:
        if image is not None and image is not picture.source:
            image.close()
