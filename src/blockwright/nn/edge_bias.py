"""A gain and a bias for the outputs whose window reaches into the padding."""

import functools
import operator

import numpy as np
import torch
from torch import Tensor, nn

from blockwright.layout.geometry import MAX_SIDE
from blockwright.nn.conv import Convolution, SizeLike, per_axis

# What a tap reads. In a transposed convolution with a stride, it may fall between two inputs.
_INSIDE, _PADDING, _BETWEEN = range(3)


def _taps_of_axis(conv: Convolution, axis: int, size: int, count: int) -> np.ndarray:
    """What each tap reads at each of `count` outputs: [output, tap]."""
    taps, before = np.arange(conv.kernel_size[axis]), conv._margins[axis][0]
    source, between = conv._locate_taps(axis, np.arange(count)[:, None], taps, before)
    return np.where(between, _BETWEEN, np.where((source < 0) | (source >= size), _PADDING, _INSIDE))


def _classify_outputs(conv: Convolution, size: tuple[int, ...]) -> np.ndarray:
    """For each output, 0 inside, or else the number of its set of padded taps, from 1."""
    # For each axis: the distinct rows of `_taps_of_axis` as they occur, and each output's row.
    patterns, pattern_numbers = [], []
    for axis, lengths in enumerate(zip(size, conv._output_size(size), strict=True)):
        unique, first, inverse = np.unique(_taps_of_axis(conv, axis, *lengths), True, True, axis=0)
        order = np.argsort(first)
        patterns.append(unique[order])
        pattern_numbers.append(np.argsort(order)[inverse.ravel()])
    classes = {bytes(conv._taps): 0}
    table = np.empty(list(map(len, patterns)), np.int64)
    for index in np.ndindex(table.shape):
        reads = functools.reduce(np.maximum.outer, map(operator.getitem, patterns, index))
        table[index] = classes.setdefault((reads == _PADDING).tobytes(), len(classes))
    return table[np.ix_(*pattern_numbers)]


class EdgeBias(nn.Module):
    """A learned gain and bias for the outputs at the border of a convolution's image.

    Those outputs see padding where others see the image. They are put in classes by which taps meet
    the padding, and each class has a gain and a bias for each channel. Classes are numbered in the
    raster order of their first outputs. The module starts as the identity.

    Args:
        conv: The sparse convolution whose output it will take.
        input_size: The size of that convolution's input images: an int, or one for each axis.
            The module serves only this size.

    Attributes:
        gain, bias: The parameters, `[classes, out_channels]`.

    Raises:
        TypeError: `conv` is not one of `bw.nn`'s convolutions.
        ValueError: `input_size` has the wrong number of axes, or is too small for `conv`.
    """

    def __init__(self, conv: Convolution, input_size: SizeLike) -> None:
        super().__init__()
        if not isinstance(conv, Convolution):
            raise TypeError(f"conv must be a blockwright.nn convolution, got {type(conv).__name__}")
        size = per_axis(input_size, "input_size", conv._axes, 1, MAX_SIDE)
        classes = _classify_outputs(conv, size)
        self.classes: Tensor
        self.register_buffer("classes", torch.tensor(classes, device=conv.values.device))
        shape = int(classes.max()), conv.out_channels
        self.gain = nn.Parameter(conv.values.new_ones(shape))
        self.bias = nn.Parameter(conv.values.new_zeros(shape))

    def forward(self, y: Tensor) -> Tensor:
        """Scale and shift the outputs at the border.

        Args:
            y: The convolution's output, with or without a batch axis.

        Returns:
            A tensor like `y`.

        Raises:
            ValueError: `y` has other channels or another size than the module was made for.
        """
        wanted = self.gain.shape[1], *self.classes.shape
        if y.shape[-len(wanted) :] != wanted:
            raise ValueError(f"y has shape {tuple(y.shape)}, but must end in {wanted}")
        gain, bias = (
            nn.functional.pad(table, (0, 0, 1, 0), value=inside)[self.classes].movedim(-1, 0)
            for table, inside in ((self.gain, 1.0), (self.bias, 0.0))
        )
        return y * gain.to(y.dtype) + bias.to(y.dtype)
