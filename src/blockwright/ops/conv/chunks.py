"""Taking a batch through planes of pixels, a few images at a time. See `layout/window.py`."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from blockwright.core.integers import round_up
from blockwright.layout import Layout
from blockwright.layout.window import Link, Part, Planes, Window

_planes = functools.lru_cache(256)(Planes)


class Convolution(NamedTuple):
    layout: Layout
    window: Window
    transposed: bool
    """Whether its outputs, and not its inputs, are the fine image."""


class Filled(NamedTuple):
    """[phase, channel, place], with `pixels` in use from `first`."""

    planes: Tensor
    first: int
    pixels: int


class Backend(Protocol):
    @property
    def chunk_bytes(self) -> int: ...

    def zeros(self, like: Tensor, phases: int, channels: int, places: int) -> Tensor:
        """Planes, which may have more places."""

    def copy(self, to: Tensor, source: Tensor, bias: Tensor | None) -> None:
        """Both are [image, channel, ...]."""

    def product(
        self, source: Filled, values: Tensor, layout: Layout, links: Sequence[Link], backward: bool
    ) -> Tensor:
        """[channel, pixel], perhaps with more of both. `values` is [block, row, column, tap]."""

    def add_sampled(
        self, values: Tensor, dy: Filled, x: Filled, layout: Layout, links: Sequence[Link]
    ) -> None:
        """`dy` has one phase."""


def plain_copy(to: Tensor, source: Tensor, bias: Tensor | None) -> None:
    to.copy_(source) if bias is None else torch.add(source, bias, out=to)


def empty_like_images(like: Tensor, channels: int, size: Sequence[int]) -> Tensor:
    """In the memory format of `like`."""
    if not like.is_contiguous() and like.movedim(1, -1).is_contiguous():
        return like.new_empty(like.shape[0], *size, channels).movedim(-1, 1)
    return like.new_empty(like.shape[0], channels, *size)


class _Room:
    """The planes of one image tensor, which each chunk of its batch fills in turn."""

    def __init__(
        self, backend: Backend, images: Tensor, side: int, planes: Planes, fine: bool, count: int
    ) -> None:
        self._images, self._geometry = images, planes
        self._parts, self._first = (
            planes.fine if fine else planes.coarse,
            round_up(planes.reach, 16),
        )
        places = 2 * self._first + count * planes.pixels
        self._planes = backend.zeros(
            images, len(self._parts), round_up(images.shape[1], side), places
        )
        self._backend, self._count = backend, count

    def filled(self, start: int) -> Filled:
        images, first = self._images[start : start + self._count], self._first
        pixels = len(images) * self._geometry.pixels
        if len(images) < self._count:
            self._planes[:, :, first + pixels :] = 0
        for phase, part in zip(self._planes, self._parts, strict=True):
            seen, kept = _both(images, phase[:, first:], self._geometry, part)
            self._backend.copy(kept, seen, None)
        return Filled(self._planes, first, pixels)


def _both(images: Tensor, phase: Tensor, planes: Planes, part: Part) -> tuple[Tensor, Tensor]:
    """The same pixels in the images and in a phase's planes."""
    count, channels = images.shape[:2]
    grid = phase[:channels, : count * planes.pixels].unflatten(1, (count, *planes.grid))
    return images[..., *part.in_image], grid.transpose(0, 1)[..., *part.in_grid]


def _images_at_once(backend: Backend, planes: Planes, conv: Convolution, batch: int) -> int:
    coarse, fine = conv.layout.shape[::-1] if conv.transposed else conv.layout.shape
    each = 4 * planes.pixels * (fine * len(planes.fine) + coarse)
    chunks = -(-batch // max(backend.chunk_bytes // each, 1))
    return -(-batch // chunks)


def _geometry(conv: Convolution, x: Tensor, y: Tensor) -> Planes:
    fine, coarse = (y, x) if conv.transposed else (x, y)
    return _planes(conv.window, tuple(fine.shape[2:]), tuple(coarse.shape[2:]))


def product(
    backend: Backend,
    source: Tensor,
    values: Tensor,
    bias: Tensor | None,
    conv: Convolution,
    size: Sequence[int],
    backward: bool,
) -> Tensor:
    """From inputs to outputs of this size, or if `backward`, the adjoint."""
    layout, into_fine = conv.layout, conv.transposed != backward
    result = empty_like_images(source, layout.shape[backward], size)
    offset = None if bias is None else bias.contiguous().view(-1, *[1] * len(size))
    if not (result.numel() and source.numel() and layout.nnz):
        return result.zero_() if offset is None else result.copy_(offset)
    planes = _geometry(conv, *((result, source) if backward else (source, result)))
    parts = planes.fine if into_fine else planes.coarse
    if sum(result[..., *part.in_image].numel() for part in parts) < result.numel():
        result.zero_() if offset is None else result.copy_(offset)
    count = _images_at_once(backend, planes, conv, len(source))
    room = _Room(backend, source, layout.block[not backward], planes, not into_fine, count)
    weights = values.unflatten(2, (layout.block[1], conv.window.taps))
    for start in range(0, len(source), count):
        filled = room.filled(start)
        for part, links in zip(parts, planes.links_into(fine=into_fine), strict=True):
            sums = backend.product(filled, weights, layout, links, backward)
            backend.copy(*_both(result[start : start + count], sums, planes, part), offset)
    return result


def sampled(backend: Backend, dy: Tensor, x: Tensor, conv: Convolution) -> Tensor:
    """The weights' gradient."""
    layout, real = conv.layout, torch.promote_types(x.dtype, torch.float32)
    rows, cols = layout.block
    values = x.new_zeros(layout.nnz, cols * conv.window.taps, rows, dtype=real).mT
    if x.numel() and dy.numel() and layout.nnz:
        planes = _geometry(conv, x, dy)
        count = _images_at_once(backend, planes, conv, len(x))
        outputs = _Room(backend, dy, rows, planes, conv.transposed, count)
        inputs = _Room(backend, x, cols, planes, not conv.transposed, count)
        for start in range(0, len(x), count):
            grads, given = outputs.filled(start), inputs.filled(start)
            for phase, links in enumerate(planes.links_into(fine=conv.transposed)):
                own = grads._replace(planes=grads.planes[phase : phase + 1])
                backend.add_sampled(values.unflatten(2, (cols, -1)), own, given, layout, links)
    return values.to(x.dtype)
