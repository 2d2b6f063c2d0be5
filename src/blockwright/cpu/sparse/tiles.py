"""How each kernel fills the registers, chosen by rule from the target and the block shape."""

from dataclasses import dataclass, replace

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu.common.tiles import SUMS_IN_FLIGHT, is_narrow
from blockwright.jit.scalars import Scalar, f32
from blockwright.jit.target import Target
from blockwright.layout.geometry import Pair
from blockwright.tuning.choice import RULE, Choice

# On Zen 4, DistilBERT at 80% gains 15% from it with one tile and 7% with two, and loses with four.
_STREAMED_TILES = 2
_FEW_FOR_TALL_TILES = 96  # rows


@dataclass(frozen=True)
class ForwardTile:
    """Rows by vectors of outputs. A panel is cut into tiles of these `heights`."""

    heights: tuple[int, ...]
    vectors: int
    lanes: int
    unroll: int
    prefetch: bool = True
    streams: bool = False
    """There are too few tiles to fetch the next strip during this one, so each fetches its own."""
    paired: bool = False
    """One broadcast serves two rows. The heights are even, and fill the FMA units in one way."""
    fetches: int = 1
    """How many lines of the next strip are fetched in each turn of the inner loop."""
    fetches_inputs: bool = False
    """It fetches each column of its panel into L1, a few steps ahead."""
    in_order: bool = False
    """Each output has one sum, however small the tile."""

    @property
    def height(self) -> int:
        return max(self.heights)

    @property
    def panel_height(self) -> int:
        """A tall tile's panel is padded to a height that whole vectors transpose."""
        return self.lanes if 8 < self.height < self.lanes else self.height

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def ways(self, height: int) -> int:
        """How many sets of sums take turns, to keep a small tile from waiting on itself."""
        most = 1 if self.in_order else self.unroll
        return min(max(SUMS_IN_FLIGHT // (height * self.vectors), 1), most)


@dataclass(frozen=True)
class MatvecTile:
    """`ways` sums that take turns, each over `fold` columns by `width` outputs."""

    width: int
    fold: int
    ways: int
    lanes: int
    unroll: int
    prefetch: bool = True


@dataclass(frozen=True)
class BatchTile:
    """`columns` sums, each of `vectors` along the batch."""

    columns: int
    vectors: int
    lanes: int
    unroll: int
    prefetch: bool = True

    @property
    def height(self) -> int:
        return self.vectors * self.lanes


@dataclass(frozen=True)
class SampledTile:
    """`columns` of a segment by `width` outputs, summed over the batch `height` rows at a time."""

    columns: int
    width: int
    height: int
    lanes: int
    along_batch: bool
    prefetch: bool = True
    paired: bool = False
    """One broadcast serves two rows."""
    fetches_outputs: bool = False
    """It fetches the next strip's outputs, and not the next tile's inputs."""


def _most_rows(target: Target, vectors: int) -> int:
    """How many rows of `vectors` sums fit beside one row of operands and a broadcast."""
    # Without FMA, the products need registers too.
    spare = 4 if target.isa == "generic" else 1
    return (target.registers - spare - vectors) // vectors


def _vectors_across(target: Target, lanes: int, outs: int) -> int:
    """The tile width that wastes least on a block's outputs."""
    needed = ceil_div(outs, lanes)
    preferred = (4, 3, 2) if target.isa == "neon" else (2, 3)
    return min(preferred, key=lambda vectors: round_up(needed, vectors)) if needed > 1 else 1


def forward_tile(
    target: Target,
    real: Scalar,
    block: Pair,
    rows: int,
    choice: Choice = RULE,
    stored: Scalar | None = None,
) -> ForwardTile:
    """`stored` is the weights' type, if it is not `real`."""
    lanes = target.lanes(real)
    vectors, unroll = _vectors_across(target, lanes, block[0]), 4
    # On Zen 4, 32x32 blocks gain 3 points of peak from the tile, and 16x1 3 from the shorter loop.
    if target.folds_broadcasts and rows > 8:
        vectors, unroll = 1, 2 if block[1] < 4 else 4
    most = _most_rows(target, vectors)
    heights: tuple[int, ...]
    if most >= 16:
        heights = (8, 12, 16)
    elif most >= 12 and vectors == 1:
        heights = (8, 12)
    elif most >= 8:
        heights = (4, 6, 8)
    else:
        heights = tuple(range(min(most, 6) // 2 + 1, min(most, 6) + 1))
    # On Ice Lake these gain 8 points of peak. A narrow weight would be widened twice.
    pairs_two = target.is_xeon_like and vectors == 2 and (stored or real) is f32
    if pairs_two and rows > _FEW_FOR_TALL_TILES:
        heights = (8, 10, 12)
    if choice.tile == "other" and len(heights) > 1:
        heights = heights[:-1]
    if rows <= 2 or rows <= 4 < heights[0]:
        heights = (2 if rows <= 2 else 4,)
    tile = ForwardTile(
        heights, vectors, lanes, choice.unroll_factor(unroll), choice.prefetch == "on"
    )
    if target.waits_for_loads and heights[-1] >= 8:
        # On Zen 5, pairs gain 10 points of peak, and the fetches up to 20 on weights past L3.
        # On Ice Lake, thin blocks gain 15 points from fetching their scattered inputs.
        tile = replace(tile, fetches_inputs=target.is_xeon_like and block[1] <= tile.unroll)
        return replace(tile, paired=vectors == 1 or pairs_two, fetches=tile.unroll)
    return replace(tile, streams=rows <= _STREAMED_TILES * heights[-1])


def matvec_tile(target: Target, real: Scalar, block: Pair, choice: Choice = RULE) -> MatvecTile:
    lanes = target.lanes(real)
    width = min(block[0], SUMS_IN_FLIGHT * lanes)
    fold = 1 << max(lanes // width, 1).bit_length() - 1
    vectors = ceil_div(fold * width, lanes)
    # Gathering inputs one by one costs more than waiting for a sum does.
    ways = 1 if fold > block[1] else min(max(SUMS_IN_FLIGHT // vectors, 1), 4)
    ways = max(ways // 2, 1) if choice.tile == "other" else ways
    return MatvecTile(
        width, fold, ways, lanes, fold * choice.unroll_factor(ways), choice.prefetch == "on"
    )


def narrow_forward_tile(target: Target, real: Scalar, choice: Choice = RULE) -> BatchTile:
    return BatchTile(SUMS_IN_FLIGHT // 2, 2, target.lanes(real), choice.unroll_factor(4))


def input_grad_tile(target: Target, real: Scalar, rows: int, choice: Choice = RULE) -> BatchTile:
    lanes = target.lanes(real)
    vectors = 4 if target.isa == "neon" else 2
    # Half a tile is a little slower, but wastes less on a batch of one half, or of three.
    if ceil_div(rows, vectors * lanes // 2) in (1, 3):
        vectors //= 2
    columns = min(_most_rows(target, vectors), 8)
    columns -= choice.tile == "other"
    unroll = 4 if target.waits_for_loads else 8
    return BatchTile(columns, vectors, lanes, choice.unroll_factor(unroll), choice.prefetch == "on")


def sampled_tile(target: Target, real: Scalar, block: Pair, choice: Choice = RULE) -> SampledTile:
    lanes, prefetch = target.lanes(real), choice.prefetch == "on"
    if is_narrow(target, real, block):
        columns = min((target.registers - 2) // (block[0] + 1), 6)
        return SampledTile(columns, block[0], 16, lanes, True, prefetch)
    vectors = _vectors_across(target, lanes, block[0])
    columns = min(_most_rows(target, vectors), 8) - (choice.tile == "other")
    tile = SampledTile(columns, vectors * lanes, 16, lanes, False, prefetch)
    # On Zen 5, pairs gain 9 points of peak. They sum even and odd rows apart, which changes the
    # last bits, so the CPU's name decides them and no measurement does.
    paired = vectors == 1 and target.with_core(target.named_core).waits_for_loads
    # This gains 4 points on Zen 5. On Zen 4, thin blocks gain 8% and square ones lose 2%.
    fetches_outputs = target.waits_for_loads or (target.folds_broadcasts and block[1] <= 4)
    return replace(tile, paired=paired, fetches_outputs=fetches_outputs)
