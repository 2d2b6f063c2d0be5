"""The convolution on the CPU, where each channel's pixels lie together, in fp32 or fp64."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from blockwright.core.integers import round_up
from blockwright.cpu.conv import launch, pixels
from blockwright.cpu.conv.launch import MARGIN, PlaneOperands
from blockwright.layout import Layout
from blockwright.layout.window import TapShift
from blockwright.ops import machine
from blockwright.ops.checks import SCALARS
from blockwright.ops.conv import chunks
from blockwright.ops.conv.chunks import FilledPlanes
from blockwright.ops.on_cpu import accumulator_dtype


def _stride(places: int) -> int:
    """An odd number of cache lines, which spreads the planes over the cache's sets."""
    return round_up(places + MARGIN, 32) + 16


def _locate(filled: FilledPlanes) -> tuple[int, int]:
    planes = filled.planes
    return planes.data_ptr() + filled.first * planes.itemsize, planes.stride(1)


def _run(
    conv_pass: launch.Pass,
    read: FilledPlanes,
    values: Tensor,
    layout: Layout,
    tap_shifts: Sequence[TapShift],
    operands: PlaneOperands,
) -> None:
    offsets = [(tap, phase * read.planes.stride(0) + shift) for tap, phase, shift in tap_shifts]
    real, taps = SCALARS[values.dtype], values.shape[3]
    launch.run(conv_pass, machine.current(), real, layout, taps, offsets, read.pixels, operands)


class _CpuConvBackend:
    chunk_bytes = 16 << 20

    def zeros(self, like: Tensor, phases: int, channels: int, places: int) -> Tensor:
        return like.new_zeros(
            phases, channels, _stride(places), dtype=accumulator_dtype(like.dtype)
        )

    def copy(self, to: Tensor, source: Tensor, bias: Tensor | None) -> None:
        gap = 5 - to.dim()
        shape, reads, writes = (
            (*by_axis[:2], *[1] * gap, *by_axis[2:])
            for by_axis in (to.shape, source.stride(), to.stride())
        )
        if reads[4] == writes[4] == 1:
            axes, transposes = (0, 1, 2, 3, 4), False
        elif reads[4] == writes[1] == 1:
            axes, transposes = (0, 2, 3, 1, 4), True
        elif reads[1] == writes[4] == 1 and bias is None:
            axes, transposes = (0, 2, 3, 4, 1), True
        else:
            return chunks.plain_copy(to, source, bias)
        if to.numel():
            dtypes = SCALARS[source.dtype], SCALARS[to.dtype]
            pixels.run(
                pixels.CopyPixels(*dtypes, transposes, bias is not None),
                machine.current(),
                (source.data_ptr(), to.data_ptr(), 0 if bias is None else bias.data_ptr()),
                [shape[axis] for axis in axes],
                [reads[axis] for axis in axes[:4]],
                [writes[axis] for axis in (*axes[:3], axes[3 + transposes])],
            )
        return None

    def product(
        self,
        source: FilledPlanes,
        values: Tensor,
        layout: Layout,
        tap_shifts: Sequence[TapShift],
        backward: bool,
    ) -> Tensor:
        stored = values.permute(0, 2, 3, 1).to(source.planes.dtype).contiguous()
        channels = layout.grid[backward] * layout.block[backward]
        result = source.planes.new_empty(channels, _stride(source.pixels))
        sides = _locate(source), (result.data_ptr(), result.stride(0))
        operands = PlaneOperands(*sides[backward], stored.data_ptr(), *sides[not backward])
        conv_pass: launch.Pass = "input_grad" if backward else "forward"
        _run(conv_pass, source, stored.permute(0, 3, 1, 2), layout, tap_shifts, operands)
        return result

    def add_sampled(
        self,
        values: Tensor,
        dy: FilledPlanes,
        x: FilledPlanes,
        layout: Layout,
        tap_shifts: Sequence[TapShift],
    ) -> None:
        operands = PlaneOperands(*_locate(x), values.data_ptr(), *_locate(dy))
        _run("weight_grad", x, values, layout, tap_shifts, operands)


product = partial(chunks.product, _CpuConvBackend())
sampled = partial(chunks.sampled, _CpuConvBackend())
