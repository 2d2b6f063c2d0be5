"""outputs = activation(bfloat16(inputs) @ W.T + bias + residual), in AMX's tile registers.

`values` is bfloat16 as [block][column][row]. There is one span, which is cut into *steps* of 32
inputs. The panel is [tile][step][row][input], and a strip's weights are paired in scratch once for
each panel. A row's sums are taken in the same order whatever the other rows are.
"""

from dataclasses import dataclass

from blockwright.core.integers import ceil_div
from blockwright.cpu.common import bfloat16, tile_registers
from blockwright.cpu.common.bfloat16 import PAIR
from blockwright.cpu.common.blocking import panels_and_spans
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.common.matrix import Matrix, Range
from blockwright.cpu.common.prefetch import fetch_stream
from blockwright.cpu.common.tile_registers import SIDE, TileSums
from blockwright.cpu.sparse import epilogue
from blockwright.cpu.sparse.arguments import Extents, SparseAreas, SparseContext, SparseSpec
from blockwright.cpu.sparse.launch import SparseCall, SparseLaunch
from blockwright.jit import amx
from blockwright.jit.builder import Builder
from blockwright.jit.scalars import bf16, f32, i16, i32
from blockwright.jit.target import Target, cache_bytes
from blockwright.jit.values import Value

_STEP = PAIR * SIDE
_HEIGHT = 2 * SIDE
# Pairing a weight takes about as long as multiplying it by a few rows in float32.
_LEAST_ROWS = 8
_PANEL_SHARE_OF_L2 = 0.5


@dataclass(frozen=True)
class AmxForward:
    spec: SparseSpec
    activation: str | None

    @property
    def name(self) -> str:
        return f"amx_forward_{self.spec.name}_{self.activation or 'plain'}"

    @property
    def width(self) -> int:
        return SIDE if self.spec.rows % (2 * SIDE) else 2 * SIDE

    def scratch(self, extents: Extents) -> SparseAreas[int]:
        """`strip` holds the bias, and `staged` the paired weights."""
        words = ceil_div(extents.span_cols, _STEP) * SIDE
        panel = ceil_div(extents.rows, _HEIGHT) * _HEIGHT * words
        return SparseAreas(panel, self.width, _HEIGHT * self.width, words * self.width, 0)

    def emit(self, k: Builder) -> None:
        ctx = SparseContext(k, self.spec)
        with tile_registers.configured(k, SIDE), ctx.panels() as rows, ctx.spans() as span:
            steps = (ctx.whole_blocks(span) + (_STEP - 1)) // _STEP
            panel = Matrix(ctx.scratch.panel.to(i32), steps * (_HEIGHT * SIDE))
            with ctx.unless_filled(rows, span):
                self._fill(ctx, rows, steps, panel)
            with ctx.strips() as strip, k.loop(strip.count, step=self.width, name="part") as col:
                first, end = ctx.bounds(span, strip.index)
                outs = Range(col, strip.first + col, (strip.count - col).at_most(self.width))
                depth = self._pair_weights(ctx, first, end, col)
                ctx.scratch.strip.store(epilogue.load_bias(ctx, outs.first, outs.count, self.width))
                with k.loop(rows.count, step=_HEIGHT, name="tile") as row:
                    tile = Range(row, rows.first + row, (rows.count - row).at_most(_HEIGHT))
                    inputs = Matrix(panel.at(row // _HEIGHT), _HEIGHT * SIDE)
                    sums = Matrix(ctx.scratch.sums, self.width)
                    is_tall = tile.count > SIDE
                    for height, is_chosen in ((_HEIGHT, is_tall), (SIDE, ~is_tall)):
                        with k.when(is_chosen):
                            self._multiply(ctx, inputs, height, first, depth, sums)
                    epilogue.write_results(ctx, sums, tile, outs, self.activation, SIDE)

    def _fill(self, ctx: SparseContext, rows: Range, steps: Value, panel: Matrix) -> None:
        k = ctx.k
        with k.loop(rows.count, name="fill") as row, k.loop(steps, name="round") as step:
            left = (ctx.plan.ins - step * _STEP).at_least(0)
            x = ctx.inputs.at(rows.first + row, step * _STEP).load_first(left, _STEP)
            to = panel.at(row // _HEIGHT, (step * _HEIGHT + row % _HEIGHT) * SIDE)
            # A vector at a time: the emulator that tests this gets the conversion of two wrong.
            for half in (0, SIDE):
                (to.to(i16) + half).store(bfloat16.narrow(x.shuffle(range(half, half + SIDE))))

    def _pair_weights(self, ctx: SparseContext, first: Value, end: Value, col: Value) -> Value:
        """Stage the blocks as [word][output], with zeros up to a whole step. Returns the steps."""
        k, spec, width = ctx.k, self.spec, self.width
        columns = (end - first) * spec.cols
        steps, inside = (columns + (_STEP - 1)) // _STEP, k.variable(columns)
        if spec.ragged_ins:
            with k.when(end > first):
                overhang = (ctx.block_cols[end - 1] + 1) * spec.cols - ctx.plan.ins
                inside.set(columns - overhang.at_least(0))
        weights = Matrix((ctx.values + first * spec.size + col).to(i16), spec.rows)
        to, whole = Matrix(ctx.scratch.staged.to(i32), width), inside // PAIR
        with k.loop(whole, name="pair") as word:
            fetch_stream(weights.at(word * PAIR), PAIR * spec.rows)
            both = (weights.at(word * PAIR + i).load(width) for i in range(PAIR))
            to.at(word).store(bfloat16.pair(*both))
        with k.loop(steps * SIDE, start=whole, name="pad") as word:
            to.at(word).store(k.constant(0, i32, width))
        with k.when(whole * PAIR < inside):
            to.at(whole).store(weights.at(whole * PAIR).load(width).cast("zext", i32))
        return steps

    def _multiply(
        self,
        ctx: SparseContext,
        inputs: Matrix,
        height: int,
        first: Value,
        steps: Value,
        to: Matrix,
    ) -> None:
        """`inputs` has a matrix row for each step, and `first` is the strip's first block."""
        k, (per_block, rest) = ctx.k, divmod(self.spec.cols, _STEP)
        sums = TileSums(k, "tdpbf16ps", height, self.width)
        weights = Matrix(ctx.scratch.staged, self.width)
        sums.load(Matrix(ctx.scratch.strip, 0))
        with k.loop(steps, name="inner") as step:
            place = step
            if not rest:  # otherwise every block is present
                place = ctx.block_cols[first + step // per_block] * per_block + step % per_block
            sums.add(Matrix(inputs.at(place), SIDE), weights.from_(step * SIDE))
        sums.store(to)


def is_usable(target: Target) -> bool:
    return target.has("avx512bf16") and amx.is_usable(target, "amx-bf16")


def forward(call: SparseCall, activation: str | None, machine: Machine) -> SparseLaunch | None:
    """The product of float32 inputs and bfloat16 weights, or None where AMX does not suit it."""
    spec, layout, target = call.spec, call.layout, machine.target
    (strips, grid_cols), ins = layout.grid, layout.shape[1]
    is_plain = spec.dtype is f32 and spec.stored is bf16 and not (spec.gated or spec.row_major)
    has_steps = spec.cols % _STEP == 0 or layout.nnz == strips * grid_cols
    has_rows = call.batch_invariant or call.rows >= _LEAST_ROWS
    suits = (
        is_plain
        and not spec.windows
        and has_steps
        and has_rows
        and spec.rows % SIDE == 0
        and ins > 0
    )
    if not (suits and is_usable(target)):
        return None
    problem = call.problem(machine.threads)._replace(element_bytes=bf16.size)
    tiles = int(cache_bytes(2) * _PANEL_SHARE_OF_L2) // (_HEIGHT * ins * bf16.size)
    blocking = panels_and_spans(
        problem, _HEIGHT, split_rows=True, by_columns=False, most_rows=max(tiles, 2) * _HEIGHT
    )._replace(span_cols=grid_cols * spec.cols)
    return SparseLaunch(AmxForward(spec, activation), call, blocking, machine, by_columns=False)
