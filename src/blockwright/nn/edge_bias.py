"""A gain and a bias for the outputs whose window reaches into the padding."""

import functools

import numpy as np
import torch
from torch import Tensor, nn

from blockwright.layout.geometry import MAX_SIDE
from blockwright.nn.conv import Convolution, SizeLike, per_axis

_INSIDE, _PADDING, _HOLE = range(3)


def _taps_of_axis(conv: Convolution, axis: int, size: int, count: int) -> np.ndarray:
    """What each tap meets at each output: [output, tap]."""
    taps, before = np.arange(conv.kernel_size[axis]), conv._margins[axis][0]
    source, between = conv._sources(axis, np.arange(count)[:, None], taps, before)
    return np.where(between, _HOLE, np.where((source < 0) | (source >= size), _PADDING, _INSIDE))


def _classes(conv: Convolution, size: tuple[int, ...]) -> np.ndarray:
    """For each output, 0 inside, or else the number of its set of padded taps, from 1."""
    kinds, places = [], []
    for axis, pair in enumerate(zip(size, conv._output_size(size), strict=True)):
        found, first, place = np.unique(_taps_of_axis(conv, axis, *pair), True, True, axis=0)
        order = np.argsort(first)
        kinds.append(found[order])
        places.append(np.argsort(order)[place.ravel()])
    numbers = {bytes(conv._taps): 0}
    table = np.empty([len(own) for own in kinds], np.int64)
    for index in np.ndindex(table.shape):
        met = functools.reduce(
            np.maximum.outer, (own[i] for own, i in zip(kinds, index, strict=True))
        )
        table[index] = numbers.setdefault((met == _PADDING).tobytes(), len(numbers))
    return table[np.ix_(*places)]


class EdgeBias(nn.Module):
    """Follows `conv` on images of `input_size`, and starts as the identity.

    Border outputs are classed by which taps meet padding, in the raster order of each class's first
    output. `gain` and `bias` are [classes, channels].
    """

    def __init__(self, conv: Convolution, input_size: SizeLike) -> None:
        super().__init__()
        if not isinstance(conv, Convolution):
            raise TypeError(f"conv must be a blockwright.nn convolution, got {type(conv).__name__}")
        classes = _classes(conv, per_axis(input_size, "input_size", conv._axes, 1, MAX_SIDE))
        self.classes: Tensor
        self.register_buffer("classes", torch.tensor(classes, device=conv.values.device))
        shape = int(classes.max()), conv.out_channels
        self.gain = nn.Parameter(conv.values.new_ones(shape))
        self.bias = nn.Parameter(conv.values.new_zeros(shape))

    def forward(self, y: Tensor) -> Tensor:
        wanted = self.gain.shape[1], *self.classes.shape
        if y.shape[-len(wanted) :] != wanted:
            raise ValueError(f"y has shape {tuple(y.shape)}, but must end in {wanted}")
        gain, bias = (
            nn.functional.pad(own, (0, 0, 1, 0), value=inside)[self.classes].movedim(-1, 0)
            for own, inside in ((self.gain, 1.0), (self.bias, 0.0))
        )
        return y * gain.to(y.dtype) + bias.to(y.dtype)
