"""The convolution on the CPU, where each channel's pixels lie together, in fp32 or fp64."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from blockwright.core.integers import round_up
from blockwright.cpu.conv import launch, pixels
from blockwright.cpu.conv.launch import MARGIN, PlaneOperands
from blockwright.layout import Layout
from blockwright.layout.window import Link
from blockwright.ops import machine
from blockwright.ops.checks import SCALARS
from blockwright.ops.conv import chunks
from blockwright.ops.conv.chunks import Filled
from blockwright.ops.on_cpu import real_type


def _stride(places: int) -> int:
    """An odd number of cache lines, which spreads the planes over the cache's sets."""
    return round_up(places + MARGIN, 32) + 16


def _start(own: Filled) -> tuple[int, int]:
    return own.planes.data_ptr() + own.first * own.planes.itemsize, own.planes.stride(1)


def _run(
    kind: launch.Pass,
    read: Filled,
    values: Tensor,
    layout: Layout,
    links: Sequence[Link],
    operands: PlaneOperands,
) -> None:
    offsets = [(tap, phase * read.planes.stride(0) + shift) for tap, phase, shift in links]
    real, taps = SCALARS[values.dtype], values.shape[3]
    launch.run(kind, machine.current(), real, layout, taps, offsets, read.pixels, operands)


class _Backend:
    chunk_bytes = 16 << 20

    def zeros(self, like: Tensor, phases: int, channels: int, places: int) -> Tensor:
        return like.new_zeros(phases, channels, _stride(places), dtype=real_type(like.dtype))

    def copy(self, to: Tensor, source: Tensor, bias: Tensor | None) -> None:
        gap = 5 - to.dim()
        shape, reads, writes = (
            (*own[:2], *[1] * gap, *own[2:]) for own in (to.shape, source.stride(), to.stride())
        )
        if reads[4] == writes[4] == 1:
            axes, turns = (0, 1, 2, 3, 4), False
        elif reads[4] == writes[1] == 1:
            axes, turns = (0, 2, 3, 1, 4), True
        elif reads[1] == writes[4] == 1 and bias is None:
            axes, turns = (0, 2, 3, 4, 1), True
        else:
            return chunks.plain_copy(to, source, bias)
        if to.numel():
            pixels.run(
                pixels.CopyPixels(
                    SCALARS[source.dtype], SCALARS[to.dtype], turns, bias is not None
                ),
                machine.current(),
                (source.data_ptr(), to.data_ptr(), 0 if bias is None else bias.data_ptr()),
                [shape[own] for own in axes],
                [reads[own] for own in axes[:4]],
                [writes[own] for own in (*axes[:3], axes[3 + turns])],
            )
        return None

    def product(
        self, source: Filled, values: Tensor, layout: Layout, links: Sequence[Link], backward: bool
    ) -> Tensor:
        stored = values.permute(0, 2, 3, 1).to(source.planes.dtype).contiguous()
        channels = layout.grid[backward] * layout.block[backward]
        result = source.planes.new_empty(channels, _stride(source.pixels))
        sides = _start(source), (result.data_ptr(), result.stride(0))
        operands = PlaneOperands(*sides[backward], stored.data_ptr(), *sides[not backward])
        kind: launch.Pass = "input_grad" if backward else "forward"
        _run(kind, source, stored.permute(0, 3, 1, 2), layout, links, operands)
        return result

    def add_sampled(
        self, values: Tensor, dy: Filled, x: Filled, layout: Layout, links: Sequence[Link]
    ) -> None:
        operands = PlaneOperands(*_start(x), values.data_ptr(), *_start(dy))
        _run("weight_grad", x, values, layout, links, operands)


product = partial(chunks.product, _Backend())
sampled = partial(chunks.sampled, _Backend())
