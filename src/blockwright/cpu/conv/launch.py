"""A sparse convolution made ready to run: its kernel loaded, and its pixels cut into bands.

Nothing here checks an operand. The caller vouches that each address holds what its view needs.
Views are [image, channel, ...], and none is empty.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu.common.blocking import threads_for, work_of
from blockwright.cpu.common.launch import Machine, lay_out_scratch
from blockwright.cpu.common.tiles import is_narrow
from blockwright.cpu.common.view import View
from blockwright.cpu.conv import sparse
from blockwright.cpu.conv import tiles as rules
from blockwright.cpu.conv.pixels import CHANNELS_LAST, SLACK, Box, Grid, Side, run_table_size
from blockwright.cpu.conv.sparse import PlanesKernel, PlanesOperands, PlanesPlan, PlanesSpec
from blockwright.jit import scratch
from blockwright.jit.call import Argument, Call, runtime_arguments
from blockwright.jit.scalars import Scalar, i64, u8
from blockwright.jit.target import Target
from blockwright.layout import Layout
from blockwright.layout.window import PhaseSlices, Planes, Window

_MOST_PLACES = 1 << 34  # so that the kernels' products of counts fit 64 bits
_MOST_UNROLLED_TAPS = 9
_WHOLE_TILES_FROM = 16  # tiles for each thread; with fewer, even shares matter more than tails
_CREW_COST = 4  # of a weight that is cleared and summed once more, in pixels copied

Pass = Literal["forward", "input_grad", "weight_grad"]


class ConvCall(NamedTuple):
    """A convolution's operands, apart from their addresses."""

    layout: Layout
    window: Window
    transposed: bool
    inputs: View
    outputs: View
    storage: Scalar | None = None
    residual: bool = False
    """It lies as the outputs do. It, `storage` and `activation` need their channels last."""
    activation: str | None = None


def pixel_step(images: View, stride: int) -> int | None:
    """How the kernels walk a row, taking every `stride`th pixel. None if they cannot."""
    if images.strides[1] == 1:
        return CHANNELS_LAST
    if stride <= 2 and images.strides[-1] == 1:
        return stride
    return CHANNELS_LAST if images.shape[1] == 1 else None


def kernel_for(conv_pass: Pass, target: Target, spec: PlanesSpec) -> PlanesKernel:
    if conv_pass == "forward":
        return sparse.ConvForward(spec, rules.pixels_tile(target, spec.real, spec.rows))
    if conv_pass == "input_grad":
        return sparse.ConvInputGrad(spec, rules.pixels_tile(target, spec.real))
    narrow = is_narrow(target, spec.real, (spec.rows, 1))
    kernel_type = sparse.NarrowConvWeightGrad if narrow else sparse.ConvWeightGrad
    return kernel_type(spec, rules.outputs_tile(target, spec.real, spec.rows))


def _columns(layout: Layout) -> tuple[np.ndarray, ...]:
    if _columns not in layout._derived:
        width, edges = layout.block[1], layout.row_starts.astype(np.int64) * layout.block[1]
        channels = (layout.block_cols[:, None] * width + np.arange(width)).astype(np.int32).ravel()
        inside = np.concatenate([[0], np.cumsum(channels < layout.shape[1])])
        layout._derived[_columns] = edges, edges[:-1] + np.diff(inside[edges]), channels
    return layout._derived[_columns]  # type: ignore[no-any-return]


def _as_one_row(images: View) -> View | None:
    """The images with their rows end to end, if that is how they lie."""
    shape, strides = images.shape, images.strides
    if any(strides[i] != shape[i + 1] * strides[i + 1] for i in range(2, len(shape) - 1)):
        return None
    return View(images.dtype, (*shape[:2], math.prod(shape[2:])), (*strides[:2], strides[-1]))


def _join_rows(call: ConvCall) -> ConvCall:
    """Where each pixel sees only itself, an image is one run, which fills vectors better."""
    if call.window.is_pointwise and call.inputs.shape[2:] == call.outputs.shape[2:]:
        inputs, outputs = _as_one_row(call.inputs), _as_one_row(call.outputs)
        if inputs and outputs:
            return call._replace(window=Window.pointwise(1), inputs=inputs, outputs=outputs)
    return call


def _three_axes(numbers: Sequence[int], filler: int) -> tuple[int, ...]:
    return *[filler] * (3 - len(numbers)), *numbers


class _Operand(NamedTuple):
    images: View
    stride: Sequence[int]
    phases: list[PhaseSlices]
    planes: int
    """The channels that scratch holds at once."""

    @property
    def step(self) -> int:
        step = pixel_step(self.images, self.stride[-1])
        assert step is not None
        return step

    @property
    def boxes(self) -> list[Box[int]]:
        return [
            Box(
                sum(axis.start * n for axis, n in zip(image, self.images.strides[2:], strict=True)),
                *_three_axes([axis.start for axis in grid], 0),
                *_three_axes([axis.stop - axis.start for axis in grid], 1),
            )
            for image, grid in self.phases
        ]

    def describe(self, places: int, width: int) -> Side[Any]:
        """With planes of so many `places`, which have yet to be given their part of scratch."""
        (_, channels, *_), (image, channel, *axes) = self.images.shape, self.images.strides
        steps = _three_axes([a * b for a, b in zip(axes, self.stride, strict=True)], 0)
        phase_stride, phases = round_up(places + SLACK, 16), len(self.phases)
        # An odd number of cache lines spreads the planes over the cache's sets.
        planes = 0, phases * phase_stride | 16, phase_stride
        boxes, runs = np.array(self.boxes, np.int64), (0, run_table_size(places, width))
        return Side[Any]._make((channels, channel, image, *steps, phases, boxes, *planes, *runs))


class _Sharing(NamedTuple):
    """The first fields of a `PlanesPlan`."""

    places: int
    unit: int
    bands: int
    crews: int
    parts: int

    @property
    def band(self) -> int:
        return ceil_div(ceil_div(self.places, self.unit), self.bands) * self.unit


def _share_product(
    places: int, most: int, kernel: PlanesKernel, threads: int, sheaves: int
) -> _Sharing:
    """A task for each band. Too few pixels to go round are shared by cutting the `sheaves`."""
    tile, parts = kernel.tile, 1
    unit = tile.width if places >= _WHOLE_TILES_FROM * threads * tile.width else tile.lanes
    units = ceil_div(places, unit)
    bands = ceil_div(units, max(most // unit, 1))
    if places < 2 * threads * tile.width and sheaves >= threads:
        parts = threads // math.gcd(bands, threads)
    else:
        bands = min(round_up(bands, threads), units)
    return _Sharing(round_up(places, tile.lanes), unit, bands, bands, parts)


def _share_weight_grad(places: int, most: int, threads: int, weights: int, planes: int) -> _Sharing:
    """Each further crew has its own sums, and each further part copies the inputs again."""
    unit = 16
    units = ceil_div(places, unit)
    crews = min(
        (count for count in range(1, min(threads, units) + 1) if threads % count == 0),
        key=lambda count: count * weights * _CREW_COST + threads // count * planes * places,
    )
    bands = min(round_up(ceil_div(units, most // unit), crews), units)
    return _Sharing(units * unit, unit, bands, crews, threads // crews)


class ConvLaunch:
    """One pass at one size, which can be run repeatedly, from any Python thread.

    Attributes:
        crews: In the weight gradient, how many sets of values it writes, to be summed.
        covers: Whether it writes every pixel. It leaves those of a fine image that no tap reaches.
    """

    def __init__(self, conv_pass: Pass, call: ConvCall, machine: Machine) -> None:
        call = _join_rows(call)
        layout, window, (rows, cols) = call.layout, call.window, call.layout.block
        fine, coarse = (
            (call.outputs, call.inputs) if call.transposed else (call.inputs, call.outputs)
        )
        planes, backward = (
            Planes(window, fine.shape[2:], coarse.shape[2:]),
            conv_pass == "input_grad",
        )
        into_fine = call.transposed != backward
        sides = (window.stride, planes.fine), ((1,) * len(window.stride), planes.coarse)
        sheaf = sparse.sheaf_strips(rows)
        inputs = _Operand(call.inputs, *sides[call.transposed], layout.shape[1])
        outputs = _Operand(call.outputs, *sides[not call.transposed], sheaf * rows)
        shifted, level = (outputs, inputs) if backward else (inputs, outputs)
        unrolled = len(level.phases) == 1 and window.taps <= _MOST_UNROLLED_TAPS
        spec = PlanesSpec(call.inputs.dtype, rows, window.taps, unrolled, shifted.step, level.step)
        spec = replace(
            spec, storage=call.storage, residual=call.residual, activation=call.activation
        )
        kernel = kernel_for(conv_pass, machine.target, spec)

        grid = Grid[int](fine.shape[0], *_three_axes(planes.grid, 1))
        places, weights = math.prod(grid), layout.nnz * rows * cols * window.taps
        if places > _MOST_PLACES:
            raise ValueError(f"with their padding, the images have over {_MOST_PLACES:,} pixels")
        self.cost = work_of(weights, places, math.prod(fine.shape) + math.prod(coarse.shape))
        threads = threads_for(self.cost, machine.threads)
        input_planes = inputs.planes * len(inputs.phases)
        most = rules.band_places(spec.real, input_planes, planes.reach, threads)
        if conv_pass == "weight_grad":
            sharing = _share_weight_grad(places, most, threads, weights, input_planes)
            spare = sharing.band * kernel.tile.width
        else:
            # Two strips may add to one input, so they cannot go side by side.
            sheaves = 1 if backward else ceil_div(layout.grid[0], sheaf)
            sharing = _share_product(places, most, kernel, threads, sheaves)
            longest = int(np.diff(layout.row_starts).max()) * rows * cols * window.taps
            spare = 0 if call.storage is None else longest
        header = machine.load_kernel(kernel, sharing.crews * sharing.parts, threads)

        operands = shifted, level
        halo = (planes.reach, 0) if into_fine else (0, planes.reach)
        described = [
            shifted.describe(sharing.band + planes.reach, grid.width),
            level.describe(sharing.band, grid.width),
        ]
        areas = [(spare + SLACK) * spec.real.size]
        for operand, side in zip(operands, described, strict=True):
            areas.append(operand.planes * side.planes_stride * spec.real.size)
            areas.append(side.phases * side.runs_stride * i64.size)
        (spare_at, *offsets), stride, size = lay_out_scratch(areas, u8, header.threads)
        by_phase = planes.tap_shifts_into(fine=into_fine)
        links = [
            (tap, phase * described[0].phase_stride + shift + halo[0])
            for tap_shifts in by_phase
            for tap, phase, shift in tap_shifts
        ]
        tables = np.cumsum([0, *map(len, by_phase)], dtype=np.int64), np.array(links, np.int64)
        plan = PlanesPlan[Argument]._make(
            (*sharing, *halo, layout.grid[0], *_columns(layout), *tables, spare_at, stride)
        )
        arguments: list[Argument] = [*plan, *grid]
        for side, planes_at, runs_at in zip(described, offsets[::2], offsets[1::2], strict=True):
            arguments += side._replace(planes_at=planes_at, runs_at=runs_at)
        self.call = Call(header, (*arguments, *runtime_arguments(PlanesOperands)), size)
        self._pack, self._run, self.crews = self.call.packer(), machine.pool.run, sharing.crews
        written = sum(box.depth * box.height * box.width for box in level.boxes)
        self.covers = written == math.prod(level.images.shape[2:])

    def run(self, shifted: int, values: int, level: int, bias: int = 0) -> None:
        memory = scratch.borrow(self.call.scratch_bytes)
        self._run(self._pack(memory.address, shifted, values, level, bias, 0, 0))
