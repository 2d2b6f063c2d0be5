"""What the families' tile rules share."""

from dataclasses import dataclass

from blockwright.core.integers import ceil_div
from blockwright.jit.scalars import Scalar
from blockwright.jit.target import Target
from blockwright.layout.geometry import Pair

# Two FMA units with a latency of four cycles stay busy only with this many independent sums.
SUMS_IN_FLIGHT = 8


@dataclass(frozen=True)
class DenseTile:
    """`height` rows by `vectors` of columns, with narrower tiles for the last columns."""

    height: int
    vectors: int
    lanes: int
    unroll: int
    copies: bool = False
    """Rows of x are copied first, even where they could be read in place."""
    prefetch: bool = True

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def widths(self) -> list[int]:
        """In vectors, from the narrowest."""
        return [*(n for n in (1, 2, 4) if n < self.vectors), self.vectors]

    def ways(self, vectors: int) -> int:
        return min(ceil_div(SUMS_IN_FLIGHT, self.height * vectors), self.unroll)


def is_narrow(target: Target, real: Scalar, block: Pair) -> bool:
    """Whether a column of a block would leave half a vector empty."""
    return 2 * block[0] <= target.lanes(real)
