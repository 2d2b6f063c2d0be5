"""Convolutions whose channels are connected in blocks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockwright.core.arguments import as_int
from blockwright.layout import Layout
from blockwright.layout.geometry import MAX_SIDE
from blockwright.layout.groups import Groups, from_groups
from blockwright.layout.window import MOST_STEP, MOST_TAPS, Sizes, Window
from blockwright.nn import blocks
from blockwright.nn.layer import Device, SparseLayer, require_layout
from blockwright.nn.stand_in import stand_in
from blockwright.ops.checks import check_are_tensors
from blockwright.ops.conv.operators import convolve

SizeLike = int | Sequence[int]

_PADDING_MODES = "zeros", "reflect", "replicate", "circular"
_SETTINGS = "stride", "padding", "dilation", "padding_mode"


def per_axis(given: SizeLike, name: str, axes: int, least: int, most: int = MOST_STEP) -> Sizes:
    each: Any = given if isinstance(given, Sequence) else [given] * axes
    if len(each) != axes:
        raise ValueError(f"{name} must be an int or {axes} of them, got {given!r}")
    return tuple(as_int(own, name, least, most) for own in each)


class Convolution(SparseLayer):
    """A block of the [out, in] `layout` connects its channels through every tap.

    In place of a layout, give pairs of (input channels, output channels), each fully connected.
    `values` is [nnz, block rows, block columns x taps]. The keywords are PyTorch's.
    """

    _dense_class: ClassVar[type[nn.Module]]
    _axes: ClassVar[int]
    transposed: ClassVar[bool] = False
    groups = 1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: SizeLike,
        layout: Layout | Groups,
        *,
        stride: SizeLike = 1,
        padding: SizeLike | str = 0,
        dilation: SizeLike = 1,
        output_padding: SizeLike = 0,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        ins = as_int(in_channels, "in_channels", 1, MAX_SIDE)
        shape = as_int(out_channels, "out_channels", 1, MAX_SIDE), ins
        kernel = per_axis(kernel_size, "kernel_size", self._axes, 1)
        if math.prod(kernel) > MOST_TAPS:
            raise ValueError(f"kernel_size {kernel} has over {MOST_TAPS} taps")
        if not isinstance(layout, Layout):
            layout = from_groups(layout, shape)
        require_layout(layout, shape, "channels")
        self._kernel_shape = [int(self.transposed), *kernel]
        super().__init__(layout, math.prod(kernel), bias, device, dtype)
        self.out_channels, self.in_channels, self.kernel_size = *shape, kernel
        self.stride = per_axis(stride, "stride", self._axes, 1)
        self.dilation = per_axis(dilation, "dilation", self._axes, 1)
        self.output_padding = per_axis(output_padding, "output_padding", self._axes, 0)
        self.padding = (
            padding if isinstance(padding, str) else per_axis(padding, "padding", self._axes, 0)
        )
        self.padding_mode = padding_mode
        self._check_geometry()

    def _write_indices(self, layout: Layout) -> None:
        super()._write_indices(layout)
        with torch.inference_mode(False):
            self.register_buffer("kernel_shape", self.row_starts.new_tensor(self._kernel_shape))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        try:
            check_kernel(state_dict, prefix, self)
        except ValueError as error:
            rest[-1].append(f"sparse layer {prefix[:-1]!r} was left as it was: {error}")
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)

    def _check_geometry(self) -> None:
        modes, words = (
            (_PADDING_MODES[:1], ()) if self.transposed else (_PADDING_MODES, ("same", "valid"))
        )
        if self.padding_mode not in modes:
            raise ValueError(f"padding_mode must be one of {modes}, got {self.padding_mode!r}")
        if isinstance(self.padding, str) and self.padding not in words:
            raise ValueError(
                f"padding must be {' or '.join(('ints', *words))}, got {self.padding!r}"
            )
        if self.padding == "same" and max(self.stride) > 1:
            raise ValueError(f"padding='same' needs a stride of 1, got {self.stride}")
        for own, stride, gap in zip(self.output_padding, self.stride, self.dilation, strict=True):
            if own >= (max(stride, gap) if self.transposed else 1):
                raise ValueError(
                    "output_padding is for a transposed convolution, and must be less than its "
                    f"stride or dilation; got {self.output_padding}"
                )

    @classmethod
    def from_dense(cls, conv: nn.Module, layout: Layout | Groups) -> Self:
        """A copy of PyTorch's convolution, with only the connections in `layout`."""
        if not isinstance(conv, cls._dense_class):
            raise TypeError(
                f"conv must be a torch.nn.{cls._dense_class.__name__}, got {type(conv).__name__}"
            )
        dense: Any = conv
        layer = cls._blank(dense, layout)
        layer._take(layer._packed(channels_first(dense).detach()), dense.weight, dense.bias)
        return layer

    @classmethod
    def _blank(cls, dense: Any, layout: Layout | Groups) -> Self:
        """On the meta device, with no bias."""
        sizes = dense.in_channels, dense.out_channels, dense.kernel_size
        settings = {name: getattr(dense, name) for name in (*_SETTINGS, "output_padding")}
        made = cls(*sizes, layout, **settings, bias=False, device="meta", dtype=dense.weight.dtype)
        return made.train(dense.training)

    def _packed(self, weight: Tensor) -> Tensor:
        """From [out, in, tap]."""
        taps = [self.layout.pack(own) for own in weight.unbind(2)]
        return blocks.input_major(torch.stack(taps, 3).flatten(2))

    def _dense_weight(self) -> Tensor:
        taps = self._effective_values().unflatten(2, (self.layout.block[1], self._taps)).unbind(3)
        weight = torch.stack([self.layout.unpack(own) for own in taps], 2)
        weight = weight.transpose(0, 1) if self.transposed else weight
        return weight.reshape(*weight.shape[:2], *self.kernel_size)

    def to_dense(self) -> nn.Module:
        """PyTorch's convolution that computes the same, with zeros for the absent blocks."""
        names = (*_SETTINGS, "output_padding") if self.transposed else _SETTINGS
        dense = self._dense_class(
            self.in_channels,
            self.out_channels,
            self.kernel_size,
            **{name: getattr(self, name) for name in names},
            bias=False,
            device="meta",
        )
        weight = self._dense_weight().detach().contiguous()
        dense.weight = nn.Parameter(weight, self.values.requires_grad)
        if self.bias is not None:
            dense.bias = nn.Parameter(self.bias.detach().clone(), self.bias.requires_grad)
        return dense.train(self.training)

    @property
    def weight(self) -> Tensor:
        """A stand-in with the dense weight's shape, dtype and device, but without its numbers."""
        channels = self._shape[::-1] if self.transposed else self._shape
        return stand_in((*channels, *self.kernel_size), self.values, self)

    @property
    def _reach(self) -> list[int]:
        return [(own - 1) * gap for own, gap in zip(self.kernel_size, self.dilation, strict=True)]

    @property
    def _margins(self) -> list[tuple[int, int]]:
        """The padding before and after each axis."""
        if isinstance(self.padding, str):
            totals = [own * (self.padding == "same") for own in self._reach]
            return [(own // 2, own - own // 2) for own in totals]
        return [(own, own) for own in self.padding]

    def _output_size(self, size: Sequence[int], wanted: Sequence[int] | None = None) -> list[int]:
        found = []
        for axis, (own, stride, reach) in enumerate(
            zip(size, self.stride, self._reach, strict=True)
        ):
            margin = sum(self._margins[axis])
            if not self.transposed:
                found.append((own + margin - reach - 1) // stride + 1)
                continue
            least = (own - 1) * stride + reach + 1 - margin
            found.append(least + self.output_padding[axis] if wanted is None else wanted[axis])
            if wanted is not None and not least <= found[-1] < least + stride:
                raise ValueError(
                    f"output_size is {tuple(wanted)}, but its axis {axis} must be "
                    f"from {least} to {least + stride - 1}"
                )
        for own in (*size, *found):
            if own < 1:
                raise ValueError(f"an image of size {tuple(size)} is too small for {self}")
        return found

    def _padded(self, x: Tensor) -> tuple[Tensor, Sizes]:
        """`x` with any padding that is not zeros, and the zeros still to come before each axis."""
        if self.padding_mode == "zeros":
            return x, tuple(own for own, _ in self._margins)
        margins = [own for pair in self._margins[::-1] for own in pair]
        return F.pad(x, margins, self.padding_mode), (0,) * self._axes

    def _sources(self, axis: int, outputs: Any, taps: Any, before: int) -> tuple[Any, Any]:
        """The input that each tap reads for each output, and whether it falls between two."""
        shifts = taps * self.dilation[axis] - before
        if self.transposed:
            return (outputs - shifts) // self.stride[axis], (outputs - shifts) % self.stride[
                axis
            ] > 0
        return outputs * self.stride[axis] + shifts, False

    def forward(self, x: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """`x` is [batch, in, ...] or [in, ...]. A transposed one takes an `output_size`."""
        check_are_tensors(x=x)
        if x.dim() == self._axes + 1 and x.shape[0] == self.in_channels:
            return self.forward(x[None], output_size)[0]
        if x.dim() != self._axes + 2 or x.shape[1] != self.in_channels:
            raise ValueError(
                f"x has shape {tuple(x.shape)}, but needs [batch, {self.in_channels}] "
                f"and then {self._axes} more dimensions"
            )
        if output_size is not None and (not self.transposed or len(output_size) < self._axes):
            raise ValueError(
                f"output_size is for a transposed convolution, with {self._axes} sizes"
            )
        size = self._output_size(x.shape[2:], output_size and output_size[-self._axes :])
        x, before = self._padded(x)
        window = Window(self.kernel_size, self.stride, self.dilation, before).numbers
        matrix = self.row_starts, self.block_cols, self._shape, window, self.transposed
        return convolve(x, self._effective_values(), self.bias, *matrix, size, False)

    def extra_repr(self) -> str:
        layout = self.layout
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            + "".join(f"{name}={getattr(self, name)!r}, " for name in _SETTINGS[:3])
            + f"bias={self.bias is not None}, block={layout.block}, density={layout.density:.3g}"
            + (", weight_norm=True" if self.gain is not None else "")
        )


class Conv1d(Convolution):
    __doc__ = Convolution.__doc__
    _dense_class, _axes = nn.Conv1d, 1


class Conv2d(Convolution):
    __doc__ = Convolution.__doc__
    _dense_class, _axes = nn.Conv2d, 2


class Conv3d(Convolution):
    __doc__ = Convolution.__doc__
    _dense_class, _axes = nn.Conv3d, 3


class ConvTranspose1d(Convolution):
    __doc__ = Convolution.__doc__
    _dense_class, _axes, transposed = nn.ConvTranspose1d, 1, True


class ConvTranspose2d(Convolution):
    __doc__ = Convolution.__doc__
    _dense_class, _axes, transposed = nn.ConvTranspose2d, 2, True


class ConvTranspose3d(Convolution):
    __doc__ = Convolution.__doc__
    _dense_class, _axes, transposed = nn.ConvTranspose3d, 3, True


_CLASSES = Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d


def check_kernel(state: Mapping[str, Any], prefix: str, conv: Any) -> None:
    """The values alone cannot tell 1x3 from 3x1, or a convolution from a transposed one."""
    stored, wanted = state.get(prefix + "kernel_shape"), [int(conv.transposed), *conv.kernel_size]
    if isinstance(stored, Tensor) and stored.tolist() != wanted:
        raise ValueError(
            f"(transposed, *kernel_size) is {stored.flatten()[:4].tolist()}, "
            f"but the layer's is {wanted}"
        )


def sparse_class_of(module: object) -> type[Convolution] | None:
    """If this is one of PyTorch's convolutions."""
    return next((own for own in _CLASSES if isinstance(module, own._dense_class)), None)


def channels_first(dense: Any) -> Tensor:
    """A PyTorch convolution's weight as [out, in, tap], with zeros between its groups."""
    weight: Tensor = dense.weight.flatten(2)
    if dense.groups > 1:
        taps = weight.unflatten(0, (dense.groups, -1)).unbind(3)
        weight = torch.stack([torch.block_diag(*own) for own in taps], 2)
    return weight.transpose(0, 1) if dense.transposed else weight
