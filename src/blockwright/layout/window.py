"""A convolution's geometry, and how it becomes shifts along one line of pixels.

The *fine* image is the one that the window slides over, and the *coarse* one has a pixel for each
place of the window. Split by stride into *phases*, padded and flattened, the fine image's channels
become *planes*, in which each tap is one shift. Neighbouring rows and images share their padding.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from blockwright.core.arguments import as_int
from blockwright.core.integers import ceil_div

Sizes = tuple[int, ...]
MAX_TAPS = 2**16
MAX_STEP = 2**16


class Window(NamedTuple):
    kernel: Sizes
    stride: Sizes
    dilation: Sizes
    padding: Sizes
    """Before each axis. What comes after follows from the sizes."""

    @classmethod
    def from_numbers(cls, numbers: Sequence[int]) -> Self:
        axes = len(numbers) // 4
        if not 1 <= axes <= 3 or len(numbers) % 4:
            raise ValueError(f"a window needs 4 numbers for each of 1 to 3 axes, got {numbers}")
        return cls(
            *(
                tuple(as_int(number, name, int(i < 3), MAX_STEP) for number in numbers[i::4])
                for i, name in enumerate(cls._fields)
            )
        )

    @property
    def numbers(self) -> list[int]:
        return [number for axis in zip(*self, strict=True) for number in axis]

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @classmethod
    def pointwise(cls, axes: int) -> Self:
        """The window in which each pixel sees only itself."""
        return cls.from_numbers([1, 1, 1, 0] * axes)

    @property
    def is_pointwise(self) -> bool:
        return set(self.kernel + self.stride) == {1} and not any(self.padding)


class TapShift(NamedTuple):
    """Through this tap, a pixel reads the one `shift` after it in a phase of the other image."""

    tap: int
    phase: int
    shift: int


class PhaseSlices(NamedTuple):
    """Where one phase's pixels lie in the image, and in the planes' grid."""

    in_image: tuple[Any, ...]
    in_grid: tuple[Any, ...]


class Planes:
    def __init__(self, window: Window, fine: Sequence[int], coarse: Sequence[int]) -> None:
        grid, spans, steps = [], [], []
        for size, count, length, stride, gap, before in zip(fine, coarse, *window, strict=True):
            reach = (length - 1) * gap // stride
            end = min((size - 1 + before) // stride + 1, count + reach)
            # A read past a row's end must land in the next row's padding.
            grid.append(max(count, count + reach - before // stride, end, reach + 1))
            steps.append([divmod(tap * gap, stride) for tap in range(length)])
            spans.append({rest: _span(size, stride, before - rest, end) for _, rest in steps[-1]})
        self.grid, self.pixels = tuple(grid), math.prod(grid)
        pitches = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
        phases = {phase: number for number, phase in enumerate(itertools.product(*spans))}
        self.links = [
            TapShift(
                tap,
                phases[tuple(phase for _, phase in place)],
                sum(shift * pitch for (shift, _), pitch in zip(place, pitches, strict=True)),
            )
            for tap, place in enumerate(itertools.product(*steps))
        ]
        self.reach = self.links[-1].shift
        self.fine = [
            PhaseSlices(*zip(*(axis[i] for axis, i in zip(spans, phase, strict=True)), strict=True))
            for phase in phases
        ]
        whole = tuple(slice(0, count) for count in coarse)
        self.coarse = [PhaseSlices(whole, whole)]

    def tap_shifts_into(self, *, fine: bool) -> list[list[TapShift]]:
        """The taps that write each phase of the fine image, or else of the coarse one."""
        if not fine:
            return [self.links]
        by_phase: list[list[TapShift]] = [[] for _ in self.fine]
        for tap, phase, shift in self.links:
            by_phase[phase].append(TapShift(tap, 0, -shift))
        return by_phase


def _span(size: int, stride: int, before: int, end: int) -> tuple[slice, slice]:
    """Of one axis, whose place m in the grid is pixel m * stride - before."""
    first = max(ceil_div(before, stride), 0)
    count = max(min((size - 1 + before) // stride + 1, end) - first, 0)
    start = first * stride - before
    return slice(start, start + count * stride, stride), slice(first, first + count)
