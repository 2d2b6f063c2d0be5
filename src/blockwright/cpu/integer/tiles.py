"""Tiles and blocking for the product of int8 weights and quantised activations."""

from dataclasses import dataclass

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu.common.blocking import Blocking, ProductSizes, useful_threads
from blockwright.cpu.common.tile_registers import SIDE
from blockwright.cpu.integer.dots import dot_lanes, matrix_instruction
from blockwright.cpu.sparse.tiles import ForwardTile
from blockwright.jit.target import Target, cache_bytes_per_thread
from blockwright.weights.int4_levels import GROUP
from blockwright.weights.int8_dot import WORD

_SPEED = 3  # against fp32's, for deciding how many threads pay
_LEAST_PANEL_TILES, _MOST_PANEL_TILES = 8, 48
_STRIPS_TOGETHER = 8  # a multiple of the strips in any chunk of the kernel
# These two come from counting instructions, and not from timings.
_LEAST_MATRIX_ROWS = 5
_LEAST_AMX_DEPTH = 8  # words; a shallower step takes as long as one of 16


@dataclass(frozen=True, kw_only=True)
class MatrixTile(ForwardTile):
    """A tile for a `matrix_instruction`, which takes `unroll` words at a time."""

    instruction: str
    depth: int
    """The words of a row that lie together in the panel. It divides a block's words."""


def _matrix_tile(target: Target, strip: int, words: int) -> MatrixTile | None:
    instruction = matrix_instruction(target)
    if instruction == "smmla":
        # Weights are zipped for each tile, so it is as tall as the registers allow.
        return MatrixTile((4, 8, 12), 2, 4, 2, instruction=instruction, depth=2 - words % 2)
    depth = max(n for n in range(1, SIDE + 1) if words % n == 0)
    if instruction is None or depth < _LEAST_AMX_DEPTH:
        return None
    heights = SIDE, 2 * SIDE
    return MatrixTile(heights, strip // SIDE, SIDE, depth, instruction=instruction, depth=depth)


def tile(
    target: Target, strip: int, rows: int, block_cols: int = WORD, *, nibbles: bool = False
) -> ForwardTile:
    """With `nibbles` it is for int4, whose bytes are made in registers, a group at a time."""
    is_matrix = rows >= _LEAST_MATRIX_ROWS and not nibbles
    if is_matrix and (found := _matrix_tile(target, strip, block_cols // WORD)):
        return found
    dot_product, lanes = target.dot_product, dot_lanes(target)
    # A masked subtraction overwrites its input, so a second vector would cost a copy.
    vectors = min(strip // lanes, {"sdot": 4, "avx512": 1}.get(dot_product, 2))
    if nibbles:
        vectors = min(vectors, target.registers // 16)
    # Besides the sums, a single instruction needs a vector of weights, and the others two.
    spare = vectors + 1 if dot_product in ("vnni", "sdot") else 2 * vectors + 4
    spare += (3 * vectors + 1) * nibbles
    most = min((target.registers - spare) // vectors, 16 if vectors == 1 else 8)
    heights: tuple[int, ...]
    heights = (8, 12, 16) if most == 16 else (4, 6, 8) if most == 8 else (most - 2, most - 1, most)
    if rows <= 2 or rows <= 4 < heights[0]:
        heights = (rows if rows <= 2 else 4,)
    if nibbles:
        return ForwardTile(heights, vectors, lanes, GROUP // WORD)
    # Unrolled, the longer sequences spill.
    unroll = 1 if dot_product in ("avx512", "avx2", "portable") else 4 if heights[-1] < 8 else 2
    paired = target.waits_for_loads and dot_product == "vnni" and rows > 4
    if paired and vectors == 2:
        # On Ice Lake this takes a dense product from 60% of the peak to 74%.
        heights = (8, 10, 12) if rows > 6 else (6,)
    return ForwardTile(
        heights,
        vectors,
        lanes,
        unroll,
        paired=paired,
        fetches_inputs=paired and target.is_xeon_like,
    )


def choose_blocking(problem: ProductSizes, tile_rows: int) -> Blocking:
    rows, activations = problem.rows, problem.rows * (problem.ins + problem.outs)
    threads = useful_threads(problem.weights // _SPEED, rows, activations, problem.threads)
    tiles = ceil_div(rows, tile_rows)
    parts = max(n for n in range(1, max(min(tiles // 2, threads), 1) + 1) if threads % n == 0)
    shares = [tiles * (i + 1) // parts - tiles * i // parts for i in range(parts)]
    if parts > 1 and shares[0] >= 4:
        # Cores differ in speed, so some work waits for whichever thread is free first.
        shares = [n for share in shares for n in (share - share // 4, share // 4)]
    row_shares = [share * tile_rows for share in shares]
    row_shares[-1] -= tiles * tile_rows - rows
    # Each panel reads all the weights again.
    in_cache = cache_bytes_per_thread(2, threads) // 3 // (problem.ins * tile_rows)
    panels = ceil_div(max(shares), min(max(in_cache, _LEAST_PANEL_TILES), _MOST_PANEL_TILES))
    panel_rows = min(max(row_shares), ceil_div(max(shares), panels) * tile_rows)
    # One span: a row's step depends on all of it.
    return Blocking(
        threads, tuple(row_shares), (1,) * (threads // parts), panel_rows, 2 * problem.ins + 128
    )


def strips_in_cache(problem: ProductSizes, strips: int) -> int:
    """L2 holds a panel, this group of strips, and the next as it arrives."""
    l2_bytes = cache_bytes_per_thread(2, problem.threads)
    groups = max(ceil_div(problem.weights, l2_bytes // 4), 1)
    return round_up(ceil_div(strips, groups), _STRIPS_TOGETHER)
