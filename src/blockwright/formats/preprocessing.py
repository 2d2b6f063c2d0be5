"""How a model wants its pictures resized, cropped and normalised."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from blockwright.core.errors import FormatError
from blockwright.formats import pictures
from blockwright.formats.pictures import Picture

PIXEL_VALUES = "pixel_values"
"""The name of an image model's input."""

_LONGEST_SIDE = 8192
_BILINEAR, _FILTERS = 2, range(6)
_CONVNEXT_UNCROPPED_FROM = 384
_AHEAD_FOR_EACH_THREAD = 2


def _is_side(number: Any) -> bool:
    return type(number) is int and 1 <= number <= _LONGEST_SIDE


def _is_real(number: Any) -> bool:
    return type(number) in (int, float) and math.isfinite(number)


@dataclass(frozen=True)
class Preprocessing:
    resize: tuple[int, ...]
    """The height and width to resize to, or only the shorter side, or nothing."""
    crop: tuple[int, ...]
    """The height and width of the centre that is then kept, or nothing."""
    resample: int
    """Pillow's number for the filter."""
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """A channel's value is `(byte * scale - mean) / std`."""
    is_bgr: bool = False

    def __post_init__(self) -> None:
        if len(self.resize) > 2 or len(self.size) != 2:
            raise ValueError("it does not bring every picture to one size")
        if not all(map(_is_side, (*self.resize, *self.crop))):
            raise ValueError(f"a picture's sides must be from 1 to {_LONGEST_SIDE}")
        if type(self.resample) is not int or self.resample not in _FILTERS:
            raise ValueError(f"Pillow has no filter {self.resample!r}")
        numbers = self.scale, *self.mean, *self.std
        has_channels = len(self.mean) == len(self.std) and len(self.mean) in (1, 3)
        if not (has_channels and all(map(_is_real, numbers)) and all(self.std)):
            raise ValueError("it needs a mean and a deviation for each of one or three channels")

    @classmethod
    def from_note(cls, note: Any) -> "Preprocessing":
        fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in dict(note).items()}
        return cls(**fields)

    @classmethod
    def from_processor(cls, settings: Mapping[str, Any], channels: int = 3) -> "Preprocessing":
        """From the settings of a transformers image processor."""
        resize = _read_size(settings.get("size")) if settings.get("do_resize", True) else ()
        is_cropped = settings.get("do_center_crop", "crop_size" in settings)
        crop = _read_size(settings.get("crop_size")) if is_cropped else ()
        crop = crop * 2 if len(crop) == 1 else crop
        if len(resize) == 1 and (share := settings.get("crop_pct")):
            side, is_whole = resize[0], resize[0] >= _CONVNEXT_UNCROPPED_FROM
            resize, crop = ((side, side), ()) if is_whole else ((int(side / share),), (side, side))
        elif isinstance(settings.get("size"), int) and not crop:
            resize *= 2

        def for_each_channel(key: str, neutral: float) -> tuple[float, ...]:
            given = settings.get(key) if settings.get("do_normalize", True) else neutral
            return tuple(given) if isinstance(given, list | tuple) else (given,) * channels  # type: ignore[return-value]

        return cls(
            resize,
            crop,
            int(settings.get("resample", _BILINEAR)),
            settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1.0,
            for_each_channel("image_mean", 0.0),
            for_each_channel("image_std", 1.0),
            bool(settings.get("do_flip_channel_order")),
        )

    @property
    def size(self) -> tuple[int, ...]:
        """The height and width of the result."""
        return self.crop or self.resize

    @property
    def largest_value(self) -> float:
        """That any picture can give, without its sign."""
        return float(np.abs(self._normalise(np.array([[[0], [255]]], np.uint8))).max())

    def _resized_size(self, width: int, height: int) -> tuple[int, int]:
        if len(self.resize) == 2:
            return self.resize[1], self.resize[0]
        shorter = self.resize[0]
        longer = int(shorter * max(width, height) / min(width, height))
        return (shorter, longer) if width <= height else (longer, shorter)

    def _normalise(self, pixels: np.ndarray) -> np.ndarray:
        mean, std = (np.array(row)[:, None, None] for row in (self.mean, self.std))
        planes = np.ascontiguousarray(pixels.transpose(2, 0, 1))
        values = planes * np.float32(self.scale / std) - np.float32(mean / std)
        return np.asarray(values[::-1] if self.is_bgr else values)

    def apply(self, picture: Picture) -> np.ndarray:
        """[channel, height, width], in float32."""
        image = pictures.decode(picture, "RGB" if len(self.mean) == 3 else "L")
        if self.resize:
            size = self._resized_size(*image.size)
            try:
                pictures.check_pixel_count(*size, "resized, it would have")
            except ValueError as error:
                raise FormatError(f"cannot use the picture {picture.name}: {error}") from None
            image = image.resize(size, self.resample)
        if self.crop:
            height, width = self.crop
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        return self._normalise(np.atleast_3d(np.asarray(image)))

    def apply_ahead(self, items: Iterable[Any], threads: int) -> Iterator[Any]:
        """The items in order, with the pictures among them prepared by other threads."""
        pool, pending, fault = ThreadPoolExecutor(threads), deque[Future[Any]](), None
        iterator = iter(items)
        try:
            while True:
                while fault is None and len(pending) <= _AHEAD_FOR_EACH_THREAD * threads:
                    try:
                        pending.append(pool.submit(self._apply_to_item, next(iterator)))
                    except Exception as error:  # the items before it come first
                        fault = error
                if not pending:
                    break
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
        if fault is not None and not isinstance(fault, StopIteration):
            raise fault

    def _apply_to_item(self, item: Any) -> Any:
        return self.apply(item) if isinstance(item, Picture) else item


def _read_size(size: Any) -> tuple[int, ...]:
    if not isinstance(size, Mapping):
        return tuple(size) if isinstance(size, list | tuple) else (size,)
    given = {key: side for key, side in size.items() if side is not None}
    for keys in (("height", "width"), ("shortest_edge",)):
        if given.keys() == set(keys):
            return tuple(given[key] for key in keys)
    raise ValueError(f"a size of {given} is not supported")
