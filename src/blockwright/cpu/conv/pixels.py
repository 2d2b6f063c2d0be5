"""Copying a band of pixels between images and a thread's planes. See `layout/window.py`.

A *band* is a range of places in the batch's line of pixels. A *run* is the part of an image's row
that falls in it, and is followed by padding up to the next run.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, NamedTuple

from blockwright.cpu.common import panels
from blockwright.cpu.common.activations import ACTIVATIONS
from blockwright.cpu.common.matrix import Matrix
from blockwright.jit.call import Field, Ptr, read_record
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, i64
from blockwright.jit.values import Index, Value, concatenate

CHANNELS_LAST = 0
"""In place of the step between a run's pixels, where it is a pixel's channels that lie together."""
SLACK = 16
"""Elements after a plane, which a copy may touch."""

_CHANNELS_AHEAD = 4  # of the prefetches; a band's part of a channel is too short for the hardware's


class Grid(NamedTuple, Generic[Field]):
    """The places of a batch, with three axes to an image."""

    images: Field
    depth: Field
    height: Field
    width: Field


class Side(NamedTuple, Generic[Field]):
    """One operand's images, and their planes in scratch, which are [channel][phase][place]."""

    channels: Field
    channel_stride: Field
    image_stride: Field
    depth_stride: Field
    """In the images, from one place of the grid to the next, as are the two that follow."""
    row_stride: Field
    pixel_stride: Field
    phases: Field
    boxes: Ptr[Field]
    """A `Box` for each phase."""
    planes_at: Field
    """In bytes, as is `runs_at`."""
    planes_stride: Field
    phase_stride: Field
    runs_at: Field
    runs_stride: Field


class Box(NamedTuple, Generic[Field]):
    """The places of an image's grid that hold one phase's pixels, and where the first pixel is."""

    offset: Field
    front: Field
    top: Field
    left: Field
    depth: Field
    height: Field
    width: Field


class _Run(NamedTuple):
    place: Value
    offset: Value
    pixels: Value


_Span = list[tuple[Pointer, Index]]
"""The vectors of an image that hold one vector of a run's pixels, and how much of each exists."""


class Epilogue(NamedTuple):
    """activation(sums x scales + bias + residual). Only with channels last may it have them all."""

    bias: Value
    """An address, which may be null."""
    scales: Pointer | None = None
    residual: Pointer | None = None
    activation: str | None = None


def run_table_size(places: int, width: int) -> int:
    """In words: a count, the leading padding, whole and partial rows, and the end."""
    return 1 + len(_Run._fields) * (places // width + 4)


class BandCopier:
    """Moves one operand's pixels. `step` is 1, 2 or `CHANNELS_LAST`."""

    def __init__(
        self, grid: Grid[Value], side: Side[Value], images: Pointer, step: int, scratch: Value
    ) -> None:
        self.k, self.side = images.k, side
        self._grid, self._images, self._step = grid, images, step
        self._real: Scalar = images.element.widened
        self._lanes = self.k.target.lanes(self._real)
        self._tables = Matrix(Pointer(scratch + side.runs_at, i64), side.runs_stride)
        self._planes = Matrix(Pointer(scratch + side.planes_at, self._real), side.planes_stride)

    def planes(self, phase: Index = 0) -> Matrix:
        return self._planes.from_(0, self.side.phase_stride * phase)

    def find_runs(self, first: Value, end: Value) -> None:
        """Choose the band that later copies move. It may reach outside the batch."""
        k, grid, side = self.k, self._grid, self.side
        rows = grid.images * grid.depth * grid.height
        end_row = ((end + grid.width - 1) // grid.width).at_most(rows)
        with k.loop(side.phases, name="phase") as phase:
            box = read_record(Box, Pointer(side.boxes, i64), phase)
            table, count = self._tables.at(phase), k.variable(0)

            def append(*run: Index) -> None:
                for i, field in enumerate(run):
                    table[count * len(run) + (1 + i)] = field
                count.set(count + 1)

            append(0, 0, 0)
            with k.loop(end_row, start=first.at_least(0) // grid.width, name="row") as row:
                sheet, origin = row // grid.height, row * grid.width + box.left
                z, y = sheet % grid.depth - box.front, row % grid.height - box.top
                start, stop = origin.at_least(first), (origin + box.width).at_most(end)
                with k.when(
                    (z >= 0) & (z < box.depth) & (y >= 0) & (y < box.height) & (stop > start)
                ):
                    offset = box.offset + sheet // grid.depth * side.image_stride
                    offset = offset + z * side.depth_stride + y * side.row_stride
                    offset = offset + (start - origin) * side.pixel_stride
                    append(start - first, offset, stop - start)
            table[0] = count.get()
            append(end - first, 0, 0)

    @contextmanager
    def _each_run(self, phase: Value, first: int = 0) -> Iterator[tuple[_Run, Value]]:
        """Each run, and the places from it to the next. Run 0 is only padding."""
        table = self._tables.at(phase)
        with self.k.loop(table[0], start=first, name="run") as index:
            run, following = (read_record(_Run, table + 1, index + i) for i in (0, 1))
            yield run, following.place - run.place

    def fill(self, phase: Value, first: Value, count: Value) -> None:
        """Copy `count` channels from `first` into the first planes, with zeros for padding."""
        images = self._images + first * self.side.channel_stride
        fill = self._fill_across if self._step == CHANNELS_LAST else self._fill_along
        fill(phase, images, count)

    def _walk_run(
        self, start: Pointer, pixels: Value, places: Value, visit: Callable[[Value, _Span], None]
    ) -> None:
        """Call `visit(place, span)` for each vector of `places`, of which `pixels` are a run's."""
        k, lanes, step = self.k, self._lanes, self._step
        extent, offsets = (pixels - 1) * step + 1, range(0, step * lanes, lanes)
        whole = extent.at_least(0) // (step * lanes) * lanes
        for first, end, is_whole in ((k.index(0), whole, True), (whole, places, False)):
            with k.loop(end, start=first, step=lanes, name="pixels") as place:
                span: _Span = []
                for offset in (place * step + offset for offset in offsets):
                    (start + offset + self.side.channel_stride * _CHANNELS_AHEAD).prefetch()
                    span.append(
                        (start + offset, lanes if is_whole else (extent - offset).at_least(0))
                    )
                visit(place, span)

    def _fill_along(self, phase: Value, images: Pointer, count: Value) -> None:
        with self.k.loop(count, name="fill") as channel, self._each_run(phase) as (run, places):

            def copy(place: Value, span: _Span) -> None:
                pixels = concatenate([at.load_first(left, self._lanes) for at, left in span])
                kept = pixels.shuffle(range(0, pixels.lanes, self._step))
                self.planes(phase).at(channel, run.place + place).store(kept)

            start = images + (channel * self.side.channel_stride + run.offset)
            self._walk_run(start, run.pixels, places, copy)

    def _fill_across(self, phase: Value, images: Pointer, count: Value) -> None:
        k, group = self.k, panels.GROUP
        with self._each_run(phase) as (run, places), k.loop(places, step=group) as place:
            to = self.planes(phase).from_(0, run.place + place)
            with k.when(place < run.pixels, likely=True):
                pixels = Matrix(images + run.offset, self.side.pixel_stride)
                lines = panels.row_pointers(pixels, place, run.pixels, group)
                for line in lines:
                    (line + count).prefetch(level=2)
                present = k.first_lanes(run.pixels - place, group)
                panels.for_each_column(
                    k, lines, count, lambda i, vector: to.at(i).store(vector.where(present, 0))
                )
            with k.when(place >= run.pixels), k.loop(count, name="clear") as channel:
                to.at(channel).store(k.constant(0, self._real, group))

    def drain(self, phase: Value, first: Value, count: Value, epilogue: Epilogue) -> None:
        """Finish the first `count` planes, and write them to the channels from `first`."""
        drain = self._drain_across if self._step == CHANNELS_LAST else self._drain_along
        drain(phase, first, count, epilogue)

    def _load_bias(self, bias: Value, lanes: int, load: Callable[[Pointer], Value]) -> Value:
        loaded = self.k.accumulator(self._real, lanes)
        with self.k.when(~bias.equals(0)):
            loaded.set(load(Pointer(bias, self._images.element)))
        return loaded.get()

    def _drain_along(self, phase: Value, first: Value, count: Value, epilogue: Epilogue) -> None:
        k, lanes, step = self.k, self._lanes, self._step
        with k.loop(count, name="drain") as channel:
            bias = self._load_bias(epilogue.bias, lanes, lambda at: at[first + channel])
            images = self._images + (first + channel) * self.side.channel_stride
            with self._each_run(phase, 1) as (run, _):

                def copy(place: Value, span: _Span) -> None:
                    sums = self.planes(phase).at(channel, run.place + place).load(lanes) + bias
                    for i, (at, left) in enumerate(span):
                        # The pixels between are another phase's, in the same band.
                        picks = [
                            lanes + lane if lane % step else (i * lanes + lane) // step
                            for lane in range(lanes)
                        ]
                        between = at.load_first(left, lanes) if step > 1 else None
                        at.store_first(left, sums.shuffle(picks, between))

                self._walk_run(images + run.offset, run.pixels, run.pixels, copy)

    def _drain_across(self, phase: Value, first: Value, count: Value, epilogue: Epilogue) -> None:
        k, group = self.k, max(self._lanes, 4)
        with k.loop(count, step=group, name="drain") as channel:
            start, left = first + channel, count - channel
            bias = self._load_bias(
                epilogue.bias, group, lambda at: (at + start).load_first(left, group)
            )
            scales = None
            if epilogue.scales is not None:
                scales = (epilogue.scales + start).load_first(left, group)
            with self._each_run(phase, 1) as (run, _):

                def store(pixel: Value, sums: Value) -> None:
                    with k.when(pixel < run.pixels, likely=True):
                        offset = run.offset + pixel * self.side.pixel_stride + start
                        sums = (sums if scales is None else sums * scales) + bias
                        if epilogue.residual is not None:
                            sums = sums + (epilogue.residual + offset).load_first(left, group)
                        at = self._images + offset
                        (at + group).prefetch(write=True)
                        at.store_first(left, ACTIVATIONS[epilogue.activation](sums))

                planes = self.planes(phase).from_(0, run.place)
                lines = panels.row_pointers(planes, channel, count, group)
                panels.for_each_column(k, lines, (run.pixels + 3) & -4, store)
