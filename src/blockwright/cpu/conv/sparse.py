"""A sparse convolution and its gradients, on planes of pixels. See `layout/window.py`.

Nothing is unfolded: a tap is an offset into a plane. A thread takes a band of pixels at a time
through planes in its own scratch (`pixels.py`), so the images cross memory once. The operand that
the taps read is *shifted*, and its band has a halo; the other is *level*. The inputs' planes hold
every channel, and the outputs' only the *sheaf* of strips in hand.

A *column* is one input channel of one block, and its weights are [tap][output].
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple

from blockwright.core.integers import ceil_div
from blockwright.cpu.common import panels
from blockwright.cpu.common.matrix import Matrix
from blockwright.cpu.common.microkernel import TileSums
from blockwright.cpu.common.tiles import SUMS_IN_FLIGHT
from blockwright.cpu.conv.pixels import BandCopier, Epilogue, Grid, Side
from blockwright.cpu.conv.tiles import PlanesTile
from blockwright.jit.builder import Builder
from blockwright.jit.call import Field, Ptr, add_task_parameters, read_record
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, i32, i64, q8
from blockwright.jit.values import Index, Value, concatenate

_SHEAF_OUTPUTS = 16  # at least, so that a pixel's channels fill a vector
_NARROW_TILE = 3  # outputs, by as many columns
_PIXELS_UNROLLED = 4


class PlanesPlan(NamedTuple, Generic[Field]):
    """A `Grid` follows it, then the shifted `Side`, the level one, and `PlanesOperands`."""

    places: Field
    """Rounded up to whole vectors."""
    unit: Field
    """Each band starts at a multiple of this."""
    bands: Field
    crews: Field
    """The shares into which the bands are cut. In the weight gradient each has its own values."""
    parts: Field
    """The tasks of a crew, which share out the weight."""
    halo_before: Field
    halo_after: Field
    strips: Field
    starts: Ptr[Field]
    """int64: each strip's first column, and then the number of columns."""
    ends: Ptr[Field]
    """int64: the column after each strip's last that is not padding."""
    channels: Ptr[Field]
    """int32: each column's input."""
    link_starts: Ptr[Field]
    """int64: the first link of each level phase, and then the number of links."""
    links: Ptr[Field]
    """int64 pairs: a tap, and its offset in the shifted planes."""
    spare_at: Field
    """In scratch: a strip's widened weights, or its transposed gradient."""
    scratch_stride: Field


class PlanesOperands(NamedTuple, Generic[Field]):
    scratch: Ptr[Field]
    shifted: Ptr[Field]
    values: Ptr[Field]
    level: Ptr[Field]
    bias: Ptr[Field]
    scales: Ptr[Field]
    residual: Ptr[Field]


@dataclass(frozen=True)
class PlanesSpec:
    dtype: Scalar
    rows: int
    taps: int
    unrolled: bool
    """The level side has one phase, and the code names each of its taps."""
    shifted_step: int
    level_step: int
    storage: Scalar | None = None
    """The values' type, if it is narrower than the sums'. The rest is for the forward pass too."""
    residual: bool = False
    activation: str | None = None

    @property
    def real(self) -> Scalar:
        return self.dtype.widened


def sheaf_strips(rows: int) -> int:
    return ceil_div(_SHEAF_OUTPUTS, rows)


@dataclass(frozen=True)
class PlanesKernel:
    spec: PlanesSpec
    tile: PlanesTile

    @property
    def name(self) -> str:
        shape = f"{self.spec.rows}x{self.spec.taps}_tile{self.tile.channels}x{self.tile.width}"
        conv_pass = type(self).__name__.replace("Conv", "").lower()
        return f"planes_{conv_pass}_{self.spec.dtype}_{shape}"

    def emit(self, k: Builder) -> None:
        ctx = _PlanesContext(k, self.spec)
        plan = ctx.plan
        self._emit_start(ctx)
        first_band, end_band = _share(plan.bands, ctx.crew, plan.crews)
        with k.loop(end_band, start=first_band, name="band") as band:
            units = _share((plan.places + plan.unit - 1) // plan.unit, band, plan.bands)
            first, end = ((edge * plan.unit).at_most(plan.places) for edge in units)
            ctx.shifted.find_runs(first - plan.halo_before, end + plan.halo_after)
            ctx.level.find_runs(first, end)
            self._emit_band(ctx, end - first)

    def _emit_start(self, ctx: "_PlanesContext") -> None:
        """What a task does before its first band."""

    def _emit_band(self, ctx: "_PlanesContext", places: Value) -> None:
        raise NotImplementedError

    def _in_tiles(self, places: Value, emit_tile: Callable[[Value, int], None]) -> None:
        """Call `emit_tile(first place, vectors)` with whole tiles, and then single vectors."""
        k, tile = places.k, self.tile
        whole = places // tile.width * tile.width
        with k.loop(whole, step=tile.width, name="tile") as place:
            emit_tile(place, tile.vectors)
        with k.loop(places, start=whole, step=tile.lanes, name="tail") as place:
            emit_tile(place, 1)


def _share(total: Value, index: Value, count: Value) -> tuple[Value, Value]:
    return total * index // count, total * (index + 1) // count


class _PlanesContext:
    def __init__(self, k: Builder, spec: PlanesSpec) -> None:
        at, task, member = add_task_parameters(k)
        records: list[Any] = []
        for record in (PlanesPlan, Grid, Side, Side, PlanesOperands):
            records.append(read_record(record, at))
            at = at + len(record._fields)
        self.plan: PlanesPlan[Value] = records[0]
        self.operands: PlanesOperands[Value] = records[4]
        self.k, self.spec, (grid, shifted, level) = k, spec, records[1:4]
        self.crew, self.part = task // self.plan.parts, task % self.plan.parts
        scratch = self.operands.scratch + member * self.plan.scratch_stride
        self.shifted = BandCopier(
            grid, shifted, Pointer(self.operands.shifted, spec.dtype), spec.shifted_step, scratch
        )
        self.level = BandCopier(
            grid, level, Pointer(self.operands.level, spec.dtype), spec.level_step, scratch
        )
        self.spare = Pointer(scratch + self.plan.spare_at, spec.real)
        self.values = Pointer(self.operands.values, spec.storage or spec.real)
        self.starts, self.channels = (
            Pointer(self.plan.starts, i64),
            Pointer(self.plan.channels, i32),
        )

    def fill_shifted(self, first: Value, count: Value) -> None:
        with self.k.loop(self.shifted.side.phases, name="phase") as phase:
            self.shifted.fill(phase, first, count)

    @contextmanager
    def each_sheaf(self, outs: Value, *, shared: bool = False) -> Iterator["_Sheaf"]:
        """All of them, or if `shared`, this task's part."""
        size, rows, strips = sheaf_strips(self.spec.rows), self.spec.rows, self.plan.strips
        count = (strips + (size - 1)) // size
        first, end = _share(count, self.part, self.plan.parts) if shared else (0, count)
        with self.k.loop(end, start=first, name="sheaf") as index:
            strip, out = index * size, index * (size * rows)
            yield _Sheaf(
                strip, (strip + size).at_most(strips), out, (outs - out).at_most(size * rows)
            )

    @contextmanager
    def each_strip(self, sheaf: "_Sheaf") -> Iterator["_Strip"]:
        with self.k.loop(sheaf.end_strip, start=sheaf.first_strip, name="strip") as strip:
            plane = (strip - sheaf.first_strip) * self.spec.rows
            outs = (sheaf.outs - plane).at_most(self.spec.rows)
            yield _Strip(self.starts[strip], Pointer(self.plan.ends, i64)[strip], plane, outs)

    def links_of(self, phase: Value) -> tuple[Value, Value]:
        """The first, and how many."""
        if self.spec.unrolled:
            return self.k.index(0), self.k.index(self.spec.taps)
        starts = Pointer(self.plan.link_starts, i64) + phase
        return starts[0], starts[1] - starts[0]

    def link(self, index: Index) -> tuple[Value, Value]:
        at = Pointer(self.plan.links, i64) + index * 2
        return self.k.index(index) if self.spec.unrolled else at[0], at[1]

    def weights(self, values: Pointer, column: Value, tap: Index) -> Matrix:
        """With a row for each column from this one on."""
        rows, taps = self.spec.rows, self.spec.taps
        return Matrix(values + (column * taps + tap) * rows, rows * taps)

    def in_groups(
        self, first: Value, end: Value, size: int, emit_group: Callable[[Value, int], None]
    ) -> None:
        """Call `emit_group(first, count)` with groups of `size`, then smaller ones."""
        whole = end - (end - first) % size
        with self.k.loop(whole, start=first, step=size, name="columns") as column:
            emit_group(column, size)
        column = self.k.variable(whole)
        for bit in reversed(range((size - 1).bit_length())):
            with self.k.when(end - column >= 1 << bit):
                emit_group(column.get(), 1 << bit)
                column += 1 << bit


class _Sheaf(NamedTuple):
    first_strip: Value
    end_strip: Value
    first_out: Value
    outs: Value


class _Strip(NamedTuple):
    first_column: Value
    end_column: Value
    plane: Value
    """Its first output's, among the sheaf's."""
    outs: Value


@dataclass(frozen=True)
class ConvForward(PlanesKernel):
    """The inputs are shifted. Vectors run along the pixels, and weights are broadcast."""

    def _emit_band(self, ctx: _PlanesContext, places: Value) -> None:
        k, spec, operands = ctx.k, self.spec, ctx.operands
        epilogue = Epilogue(
            operands.bias,
            Pointer(operands.scales, spec.real) if spec.storage is q8 else None,
            Pointer(operands.residual, spec.dtype) if spec.residual else None,
            spec.activation,
        )
        ctx.fill_shifted(k.index(0), ctx.shifted.side.channels)
        with (
            ctx.each_sheaf(ctx.level.side.channels, shared=True) as sheaf,
            k.loop(ctx.level.side.phases, name="phase") as phase,
        ):
            with ctx.each_strip(sheaf) as strip:
                values = self._widen_strip(ctx, strip)
                self._in_tiles(places, partial(self._emit_tiles, ctx, strip, values, phase))
            ctx.level.drain(phase, sheaf.first_out, sheaf.outs, epilogue)

    def _widen_strip(self, ctx: _PlanesContext, strip: _Strip) -> Pointer:
        """Where column 0 would be, for values that can be broadcast as they are."""
        if self.spec.storage is None:
            return ctx.values
        size, lanes = self.spec.rows * self.spec.taps, self.tile.lanes
        first, end = strip.first_column * size, strip.end_column * size
        widened = ctx.spare + (0 - first)
        with ctx.k.loop(end, start=first, step=lanes, name="widen") as i:
            (widened + i).store((ctx.values + i).load_first(end - i, lanes))
        return widened

    def _emit_tiles(
        self,
        ctx: _PlanesContext,
        strip: _Strip,
        values: Pointer,
        phase: Value,
        place: Value,
        vectors: int,
    ) -> None:
        k, spec, height = ctx.k, self.spec, self.tile.channels
        first_link, links = ctx.links_of(phase)
        offsets = [ctx.link(tap)[1] for tap in range(spec.taps if spec.unrolled else 0)]

        def emit_tile(out: Value, count: int) -> None:
            sums = TileSums(k, spec.real, count, vectors, self.tile.lanes, 1)
            with k.loop(strip.end_column, start=strip.first_column, name="column") as column:
                plane = ctx.shifted.planes().at(ctx.channels[column], place)

                def add(tap: Index, offset: Value) -> None:
                    sums.add(
                        0, plane + offset, ctx.weights(values + out, column, tap).start.__getitem__
                    )

                for tap, offset in enumerate(offsets):
                    add(tap, offset)
                if not spec.unrolled:
                    with k.loop(links, name="inner") as index:
                        add(*ctx.link(first_link + index))
            sums.store(ctx.level.planes(phase).from_(strip.plane + out, place))

        whole = spec.rows // height * height
        with k.loop(whole, step=height, name="outs") as out:
            emit_tile(out, height)
        if whole < spec.rows:
            emit_tile(k.index(whole), spec.rows - whole)


@dataclass(frozen=True)
class ConvInputGrad(PlanesKernel):
    """The outputs are shifted.

    A tile sums a few columns over a strip's outputs and taps, and adds each to its channel.
    """

    def _emit_band(self, ctx: _PlanesContext, places: Value) -> None:
        k, inputs = ctx.k, ctx.level.side
        with k.loop(inputs.phases) as phase, k.loop(inputs.channels) as channel:
            panels.clear(k, ctx.level.planes(phase).at(channel), places, self.tile.lanes)
        with ctx.each_sheaf(ctx.shifted.side.channels) as sheaf:
            ctx.fill_shifted(sheaf.first_out, sheaf.outs)
            with ctx.each_strip(sheaf) as strip, k.loop(inputs.phases, name="phase") as phase:

                def emit_group(column: Value, count: int) -> None:
                    emit_tile = partial(self._emit_tile, ctx, strip, phase, column, count)
                    self._in_tiles(places, emit_tile)

                ctx.in_groups(strip.first_column, strip.end_column, self.tile.channels, emit_group)
        with k.loop(inputs.phases, name="phase") as phase:
            ctx.level.drain(phase, k.index(0), inputs.channels, Epilogue(ctx.operands.bias))

    def _emit_tile(
        self,
        ctx: _PlanesContext,
        strip: _Strip,
        phase: Value,
        column: Value,
        count: int,
        place: Value,
        vectors: int,
    ) -> None:
        k, (first_link, links) = ctx.k, ctx.links_of(phase)
        sums = TileSums(k, self.spec.real, count, vectors, self.tile.lanes, 1)
        with k.loop(links, name="link") as index:
            tap, offset = ctx.link(first_link + index)
            planes = ctx.shifted.planes().from_(strip.plane, place + offset)
            weights = ctx.weights(ctx.values, column, tap)
            with k.loop(strip.outs, name="inner") as out:
                sums.add(0, planes.at(out), lambda i: weights.from_(0, out).at(i).load())
        inputs = ctx.level.planes(phase)
        sums.add_to([inputs.at(ctx.channels[column + i], place) for i in range(count)])


_Line = tuple[Pointer, Pointer]
"""What one tap of one column reads, and its weights."""
_ForLines = Callable[[int, Callable[[list[_Line]], None]], None]
"""Visits a strip's lines, in groups of at most the given size."""


@dataclass(frozen=True)
class _WeightGrad(PlanesKernel):
    """Sums into the crew's values. The inputs are shifted."""

    def _own_columns(self, ctx: _PlanesContext) -> tuple[Pointer, Value, Value]:
        """The crew's values, and the first and the end of this task's columns in them."""
        columns = ctx.starts[ctx.plan.strips]
        values = ctx.values + ctx.crew * columns * (self.spec.taps * self.spec.rows)
        return values, *_share(columns, ctx.part, ctx.plan.parts)

    def _emit_start(self, ctx: _PlanesContext) -> None:
        k, size, lanes = ctx.k, self.spec.taps * self.spec.rows, self.tile.lanes
        values, first, end = self._own_columns(ctx)
        with k.loop(end * size, start=first * size, step=lanes, name="clear") as i:
            (values + i).store_first(end * size - i, k.constant(0, self.spec.real, lanes))

    def _emit_band(self, ctx: _PlanesContext, places: Value) -> None:
        k, (values, first, end) = ctx.k, self._own_columns(ctx)
        ctx.fill_shifted(k.index(0), ctx.shifted.side.channels)
        with (
            ctx.each_sheaf(ctx.level.side.channels) as sheaf,
            k.when((ctx.starts[sheaf.first_strip] < end) & (ctx.starts[sheaf.end_strip] > first)),
            k.loop(ctx.level.side.phases, name="phase") as phase,
        ):
            ctx.level.fill(phase, sheaf.first_out, sheaf.outs)
            first_link, links = ctx.links_of(phase)

            def find_line(index: Value) -> _Line:
                column, (tap, offset) = index // links, ctx.link(first_link + index % links)
                plane = ctx.shifted.planes().at(ctx.channels[column], offset)
                return plane, ctx.weights(values, column, tap).start

            with ctx.each_strip(sheaf) as strip:
                start, stop = strip.first_column.at_least(first), strip.end_column.at_most(end)

                def for_lines(size: int, emit_lines: Callable[[list[_Line]], None]) -> None:
                    def emit_group(index: Value, count: int) -> None:
                        emit_lines([find_line(index + i) for i in range(count)])

                    ctx.in_groups(start * links, stop * links, size, emit_group)

                with k.when(stop > start):
                    grads = ctx.level.planes(phase).from_(strip.plane)
                    self._emit_strip(ctx, grads, strip.outs, places, for_lines)

    def _emit_strip(
        self,
        ctx: _PlanesContext,
        grads: Matrix,
        outs: Value,
        places: Value,
        for_lines: _ForLines,
    ) -> None:
        raise NotImplementedError


def _add_first(at: Pointer, count: Value, sums: Value) -> None:
    at.store_first(count, at.load_first(count, sums.lanes) + sums)


@dataclass(frozen=True)
class ConvWeightGrad(_WeightGrad):
    """Vectors run along a block's outputs, and inputs are broadcast."""

    def _emit_strip(
        self,
        ctx: _PlanesContext,
        grads: Matrix,
        outs: Value,
        places: Value,
        for_lines: _ForLines,
    ) -> None:
        k, width = ctx.k, self.tile.width
        transposed = Matrix(ctx.spare, width)
        with k.loop(outs, step=width, name="outs") as out:
            panels.transpose(
                k, grads.from_(out), outs - out, places, transposed, width, zeros=False
            )

            def emit_lines(lines: list[_Line]) -> None:
                totals = self._sum_over_pixels(k, transposed, [line for line, _ in lines], places)
                for (_, weights), total in zip(lines, totals, strict=True):
                    _add_first(weights + out, outs - out, total)

            for_lines(self.tile.channels, emit_lines)

    def _sum_over_pixels(
        self, k: Builder, transposed: Matrix, lines: list[Pointer], count: Value
    ) -> list[Value]:
        vectors, width = self.tile.vectors, self.tile.width
        ways = min(ceil_div(SUMS_IN_FLIGHT, len(lines) * vectors), _PIXELS_UNROLLED)
        k.require_registers((ways * len(lines) + 1) * vectors + 1)
        totals = [[k.accumulator(self.spec.real, width) for _ in range(ways)] for _ in lines]
        with k.loop(count, step=_PIXELS_UNROLLED, name="inner") as pixel:
            for turn in range(_PIXELS_UNROLLED):
                vector = transposed.from_(pixel).at(turn).load_here(width)
                for turns, line in zip(totals, lines, strict=True):
                    turns[turn % ways] += vector * (line + pixel)[turn]
        return [sum(others, first.get()) for first, *others in totals]


@dataclass(frozen=True)
class NarrowConvWeightGrad(_WeightGrad):
    """For blocks with few outputs: vectors run along the pixels, and are summed across at last."""

    def _emit_strip(
        self,
        ctx: _PlanesContext,
        grads: Matrix,
        outs: Value,
        places: Value,
        for_lines: _ForLines,
    ) -> None:
        k, lanes = ctx.k, self.tile.lanes
        with k.loop(outs, step=_NARROW_TILE, name="outs") as out:
            rows = panels.row_pointers(grads, out, outs, min(self.spec.rows, _NARROW_TILE))

            def emit_lines(lines: list[_Line]) -> None:
                totals = [[k.accumulator(self.spec.real, lanes) for _ in rows] for _ in lines]
                with k.loop(places, step=lanes, name="inner") as pixel:
                    vectors = [(row + pixel).load_here(lanes) for row in rows]
                    for (line, _), sums in zip(lines, totals, strict=True):
                        inputs = (line + pixel).load_here(lanes)
                        for total, vector in zip(sums, vectors, strict=True):
                            total += inputs * vector
                for (_, weights), sums in zip(lines, totals, strict=True):
                    folded = concatenate([total.fold(1) for total in sums])
                    _add_first(weights + out, outs - out, folded)

            for_lines(_NARROW_TILE, emit_lines)
