"""Taking a batch through planes on a GPU, a few images at a time. See `layout/window.py`."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from blockwright.core.integers import ceil_div, round_up
from blockwright.layout import Layout
from blockwright.layout.window import PhaseSlices, Planes, TapShift, Window
from blockwright.ops.on_cpu import empty_in_order

_planes = functools.lru_cache(256)(Planes)


class ConvSpec(NamedTuple):
    layout: Layout
    window: Window
    transposed: bool
    """Whether its outputs, and not its inputs, are the fine image."""


class FilledPlanes(NamedTuple):
    """[phase, channel, place], with `pixels` in use from `first`."""

    planes: Tensor
    first: int
    pixels: int


class ConvBackend(Protocol):
    @property
    def chunk_bytes(self) -> int: ...

    def zeros(self, like: Tensor, phases: int, channels: int, places: int) -> Tensor:
        """Planes, which may have more places."""

    def product(
        self,
        source: FilledPlanes,
        values: Tensor,
        layout: Layout,
        tap_shifts: Sequence[TapShift],
        backward: bool,
    ) -> Tensor:
        """[channel, pixel], perhaps with more of both. `values` is [block, row, column, tap]."""

    def add_sampled(
        self,
        values: Tensor,
        dy: FilledPlanes,
        x: FilledPlanes,
        layout: Layout,
        tap_shifts: Sequence[TapShift],
    ) -> None:
        """`dy` has one phase."""


def _copy(to: Tensor, source: Tensor, bias: Tensor | None) -> None:
    to.copy_(source) if bias is None else torch.add(source, bias, out=to)


def empty_with_channels_last(like: Tensor, shape: Sequence[int]) -> Tensor:
    return empty_in_order(like, shape, (0, *range(2, len(shape)), 1))


def empty_like_images(like: Tensor, channels: int, size: Sequence[int]) -> Tensor:
    """In the memory format of `like`."""
    shape = like.shape[0], channels, *size
    if not like.is_contiguous() and like.movedim(1, -1).is_contiguous():
        return empty_with_channels_last(like, shape)
    return like.new_empty(shape)


class _PlaneBuffer:
    """The planes of one image tensor, which each chunk of its batch fills in turn."""

    def __init__(
        self,
        backend: ConvBackend,
        images: Tensor,
        side: int,
        planes: Planes,
        fine: bool,
        count: int,
    ) -> None:
        self._images, self._geometry = images, planes
        self._parts = planes.fine if fine else planes.coarse
        self._first = round_up(planes.reach, 16)
        places = 2 * self._first + count * planes.pixels
        self._planes = backend.zeros(
            images, len(self._parts), round_up(images.shape[1], side), places
        )
        self._count = count

    def fill(self, start: int) -> FilledPlanes:
        images, first = self._images[start : start + self._count], self._first
        pixels = len(images) * self._geometry.pixels
        if len(images) < self._count:
            self._planes[:, :, first + pixels :] = 0
        for phase, part in zip(self._planes, self._parts, strict=True):
            in_images, in_planes = _view_part(images, phase[:, first:], self._geometry, part)
            in_planes.copy_(in_images)
        return FilledPlanes(self._planes, first, pixels)


def _view_part(
    images: Tensor, phase: Tensor, planes: Planes, part: PhaseSlices
) -> tuple[Tensor, Tensor]:
    """The same pixels in the images and in a phase's planes."""
    count, channels = images.shape[:2]
    grid = phase[:channels, : count * planes.pixels].unflatten(1, (count, *planes.grid))
    return images[..., *part.in_image], grid.transpose(0, 1)[..., *part.in_grid]


def _images_at_once(backend: ConvBackend, planes: Planes, conv: ConvSpec, batch: int) -> int:
    coarse, fine = conv.layout.shape[::-1] if conv.transposed else conv.layout.shape
    image_bytes = 4 * planes.pixels * (fine * len(planes.fine) + coarse)
    chunks = ceil_div(batch, max(backend.chunk_bytes // image_bytes, 1))
    return ceil_div(batch, chunks)


def _planes_for(conv: ConvSpec, x: Tensor, y: Tensor) -> Planes:
    fine, coarse = (y, x) if conv.transposed else (x, y)
    return _planes(conv.window, tuple(fine.shape[2:]), tuple(coarse.shape[2:]))


def product(
    backend: ConvBackend,
    source: Tensor,
    values: Tensor,
    bias: Tensor | None,
    conv: ConvSpec,
    size: Sequence[int],
    backward: bool,
) -> Tensor:
    """From inputs to outputs of this size, or if `backward`, the adjoint."""
    layout, into_fine = conv.layout, conv.transposed != backward
    result = empty_like_images(source, layout.shape[backward], size)
    offset = None if bias is None else bias.contiguous().view(-1, *[1] * len(size))
    if not (result.numel() and source.numel() and layout.nnz):
        return result.zero_() if offset is None else result.copy_(offset)
    planes = _planes_for(conv, *((result, source) if backward else (source, result)))
    parts = planes.fine if into_fine else planes.coarse
    if sum(result[..., *part.in_image].numel() for part in parts) < result.numel():
        result.zero_() if offset is None else result.copy_(offset)
    count = _images_at_once(backend, planes, conv, len(source))
    buffer = _PlaneBuffer(backend, source, layout.block[not backward], planes, not into_fine, count)
    weights = values.unflatten(2, (layout.block[1], conv.window.taps))
    for start in range(0, len(source), count):
        filled = buffer.fill(start)
        for part, tap_shifts in zip(parts, planes.tap_shifts_into(fine=into_fine), strict=True):
            sums = backend.product(filled, weights, layout, tap_shifts, backward)
            _copy(*_view_part(result[start : start + count], sums, planes, part), offset)
    return result


def sampled(backend: ConvBackend, dy: Tensor, x: Tensor, conv: ConvSpec) -> Tensor:
    """The weights' gradient."""
    layout, real = conv.layout, torch.promote_types(x.dtype, torch.float32)
    rows, cols = layout.block
    values = x.new_zeros(layout.nnz, cols * conv.window.taps, rows, dtype=real).mT
    if x.numel() and dy.numel() and layout.nnz:
        planes = _planes_for(conv, x, dy)
        count = _images_at_once(backend, planes, conv, len(x))
        outputs = _PlaneBuffer(backend, dy, rows, planes, conv.transposed, count)
        inputs = _PlaneBuffer(backend, x, cols, planes, not conv.transposed, count)
        for start in range(0, len(x), count):
            grads, x_planes = outputs.fill(start), inputs.fill(start)
            for phase, tap_shifts in enumerate(planes.tap_shifts_into(fine=conv.transposed)):
                phase_grads = grads._replace(planes=grads.planes[phase : phase + 1])
                backend.add_sampled(
                    values.unflatten(2, (cols, -1)), phase_grads, x_planes, layout, tap_shifts
                )
    return values.to(x.dtype)
