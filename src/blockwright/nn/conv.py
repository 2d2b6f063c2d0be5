"""Convolutions whose channels are connected in blocks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockwright.core.arguments import as_int
from blockwright.cpu.common.checks import check_gate
from blockwright.layout import Layout
from blockwright.layout.arrays import input_major
from blockwright.layout.geometry import MAX_SIDE
from blockwright.layout.groups import Groups, from_groups
from blockwright.layout.window import MAX_STEP, MAX_TAPS, Sizes, Window
from blockwright.nn.dense import copy_parameter
from blockwright.nn.layer import Device, SparseLayer, require_layout
from blockwright.nn.stand_in import stand_in
from blockwright.ops.checks import check_are_tensors
from blockwright.ops.conv.operators import route_convolve

SizeLike = int | Sequence[int]

_PADDING_MODES = "zeros", "reflect", "replicate", "circular"
_SETTINGS = "stride", "padding", "dilation", "padding_mode"


def per_axis(size: SizeLike, name: str, axes: int, least: int, most: int = MAX_STEP) -> Sizes:
    sizes: Any = size if isinstance(size, Sequence) else [size] * axes
    if len(sizes) != axes:
        raise ValueError(f"{name} must be an int or {axes} of them, got {size!r}")
    return tuple(as_int(length, name, least, most) for length in sizes)


class Convolution(SparseLayer):
    """The base of the six convolutions, which differ only in their axes and in `transposed`.

    Args:
        in_channels, out_channels: The numbers of channels of the input and the output.
        kernel_size: The kernel's size: an int, or one for each axis.
        layout: Which channels are connected: a `bw.Layout` of shape `(out_channels, in_channels)`,
            in which a block connects its channels through every tap. Or else pairs of
            `(input channels, output channels)`, each fully connected. Pairs may overlap and differ
            in size, and a connection that is named twice has one weight. Their blocks are the
            tallest that add no connection, so outputs in runs of 16 are fast.
        stride, dilation: As in PyTorch: an int, or one for each axis.
        padding: The same. A convolution that is not transposed also takes `"valid"`, and with a
            stride of 1, `"same"`.
        output_padding: Only for a transposed convolution: what is added to the end of each axis
            of the output. It must be less than the stride or the dilation.
        bias: Whether to learn a bias.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`. A transposed
            convolution takes only `"zeros"`.
        device: Where the parameters and buffers are made.
        dtype: float32, bfloat16, float16 or float64. None means PyTorch's default.

    Attributes:
        in_channels, out_channels, padding_mode: As given.
        kernel_size, stride, dilation, output_padding: As given, with one int for each axis.
        padding: One int for each axis, or `"same"` or `"valid"`.
        transposed: Whether this is a transposed convolution.
        groups: Always 1. The layout takes the place of PyTorch's groups.

    Raises:
        TypeError: A size is not an int, or `dtype` is none of the four.
        ValueError: A size is out of range, the settings do not go together, or `layout` does
            not fit the channels.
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
        if math.prod(kernel) > MAX_TAPS:
            raise ValueError(f"kernel_size {kernel} has over {MAX_TAPS} taps")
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

    def _stored_layout(self, state: dict[str, Any], prefix: str) -> Layout:
        check_kernel(state, prefix, self)
        return super()._stored_layout(state, prefix)

    def _check_geometry(self) -> None:
        modes = _PADDING_MODES[:1] if self.transposed else _PADDING_MODES
        words = () if self.transposed else ("same", "valid")
        if self.padding_mode not in modes:
            raise ValueError(f"padding_mode must be one of {modes}, got {self.padding_mode!r}")
        if isinstance(self.padding, str) and self.padding not in words:
            raise ValueError(
                f"padding must be {' or '.join(('ints', *words))}, got {self.padding!r}"
            )
        if self.padding == "same" and max(self.stride) > 1:
            raise ValueError(f"padding='same' needs a stride of 1, got {self.stride}")
        for extra, stride, gap in zip(self.output_padding, self.stride, self.dilation, strict=True):
            if extra >= (max(stride, gap) if self.transposed else 1):
                raise ValueError(
                    "output_padding is for a transposed convolution, and must be less than its "
                    f"stride or dilation; got {self.output_padding}"
                )

    @classmethod
    def from_dense(cls, conv: nn.Module, layout: Layout | Groups) -> Self:
        """Make a sparse copy of PyTorch's convolution, with only the connections in `layout`.

        Args:
            conv: The `torch.nn` module of the same name. It may have groups, and is not changed.
            layout: The connections to keep, as for the constructor.

        Returns:
            A layer with the settings, device, dtype and training mode of `conv`.

        Raises:
            TypeError: `conv` is another kind of module.
            ValueError: `layout` does not fit its channels.
        """
        if not isinstance(conv, cls._dense_class):
            raise TypeError(
                f"conv must be a torch.nn.{cls._dense_class.__name__}, got {type(conv).__name__}"
            )
        dense: Any = conv
        layer = cls._empty_like(dense, layout)
        values = layer._pack_weight(weight_by_tap(dense).detach())
        layer._materialize(values, dense.weight, dense.bias)
        return layer

    @classmethod
    def _empty_like(cls, dense: Any, layout: Layout | Groups) -> Self:
        """A layer with the settings of `dense`, but on the meta device and with no bias."""
        sizes = dense.in_channels, dense.out_channels, dense.kernel_size
        settings = {name: getattr(dense, name) for name in (*_SETTINGS, "output_padding")}
        layer = cls(*sizes, layout, **settings, bias=False, device="meta", dtype=dense.weight.dtype)
        return layer.train(dense.training)

    def _pack_weight(self, weight: Tensor) -> Tensor:
        """The `values` of a weight of shape [out, in, tap]."""
        taps = [self.layout.pack(tap) for tap in weight.unbind(2)]
        return cast(Tensor, input_major(torch.stack(taps, 3).flatten(2)))

    def _dense_weight(self) -> Tensor:
        taps = self._effective_values().unflatten(2, (self.layout.block[1], self._taps)).unbind(3)
        weight = torch.stack([self.layout.unpack(tap) for tap in taps], 2)
        weight = weight.transpose(0, 1) if self.transposed else weight
        return weight.reshape(*weight.shape[:2], *self.kernel_size)

    def to_dense(self) -> nn.Module:
        """Make the `torch.nn` convolution that computes the same.

        Returns:
            A copy with zeros for the absent blocks, and with any weight normalisation folded in.
        """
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
        dense.bias = copy_parameter(self.bias)
        return dense.train(self.training)

    @property
    def weight(self) -> Tensor:
        """A stand-in with the dense weight's shape, dtype and device, but without its numbers.

        `layer.weight.to_dense()` builds the weight.
        """
        channels = self._shape[::-1] if self.transposed else self._shape
        return stand_in((*channels, *self.kernel_size), self.values, self)

    @property
    def _reach(self) -> list[int]:
        """For each axis, the distance from the first tap to the last."""
        return [(taps - 1) * gap for taps, gap in zip(self.kernel_size, self.dilation, strict=True)]

    @property
    def _margins(self) -> list[tuple[int, int]]:
        """The padding before and after each axis."""
        if isinstance(self.padding, str):
            totals = [reach * (self.padding == "same") for reach in self._reach]
            return [(total // 2, total - total // 2) for total in totals]
        return [(margin, margin) for margin in self.padding]

    def _output_size(self, size: Sequence[int], wanted: Sequence[int] | None = None) -> list[int]:
        output, axes = [], zip(size, self.stride, self._reach, strict=True)
        for axis, (length, stride, reach) in enumerate(axes):
            margin = sum(self._margins[axis])
            if not self.transposed:
                output.append((length + margin - reach - 1) // stride + 1)
                continue
            least = (length - 1) * stride + reach + 1 - margin
            output.append(least + self.output_padding[axis] if wanted is None else wanted[axis])
            if wanted is not None and not least <= output[-1] < least + stride:
                raise ValueError(
                    f"output_size is {tuple(wanted)}, but its axis {axis} must be "
                    f"from {least} to {least + stride - 1}"
                )
        for length in (*size, *output):
            if length < 1:
                raise ValueError(f"an image of size {tuple(size)} is too small for {self}")
        return output

    def _pad_input(self, x: Tensor) -> tuple[Tensor, Sizes]:
        """`x` with any padding that is not zeros, and the zeros still to come before each axis."""
        if self.padding_mode == "zeros":
            return x, tuple(before for before, _ in self._margins)
        margins = [margin for pair in self._margins[::-1] for margin in pair]
        return F.pad(x, margins, self.padding_mode), (0,) * self._axes

    def _locate_taps(self, axis: int, outputs: Any, taps: Any, before: int) -> tuple[Any, Any]:
        """The input that each tap reads for each output, and whether it falls between two."""
        shifts, stride = taps * self.dilation[axis] - before, self.stride[axis]
        if self.transposed:
            return (outputs - shifts) // stride, (outputs - shifts) % stride > 0
        return outputs * stride + shifts, False

    def forward(
        self, x: Tensor, output_size: Sequence[int] | None = None, *, gate: Tensor | None = None
    ) -> Tensor:
        """Apply the convolution.

        It has gradients of every order, and works under autocast and `torch.compile`, but not
        under `torch.func` or `torch.jit`.

        Args:
            x: The input, `[batch, in_channels, ...]` or `[in_channels, ...]`.
            output_size: Only for a transposed convolution: which of the possible sizes to give the
                output. It takes the place of `output_padding`.
            gate: A factor for each block, `[nnz]`, or None. A block whose gate is zero is still
                multiplied, as zeros, until `bw.set_layout` removes it.

        Returns:
            The output, in the memory format of `x`.

        Raises:
            TypeError: `x` is not a tensor or, outside autocast, has another dtype than the layer.
            ValueError: `x` has the wrong shape or is too small, `output_size` is impossible, or
                `gate` has the wrong shape.
        """
        check_are_tensors(x=x, gate=gate)
        if x.dim() == self._axes + 1 and x.shape[0] == self.in_channels:
            return self.forward(x[None], output_size, gate=gate)[0]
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
        x, before = self._pad_input(x)
        window = Window(self.kernel_size, self.stride, self.dilation, before).numbers
        matrix = self.row_starts, self.block_cols, self._shape, window, self.transposed
        values = self._effective_values()
        if gate is not None:
            check_gate(gate.shape, values.shape[0])
            factors = gate[:, None, None]
            # A closed gate passes no NaN. Finite weights stay, for the gate's own gradient.
            values = (values.masked_fill((factors == 0) & ~values.isfinite(), 0) * factors).to(
                values.dtype
            )
        return route_convolve(x, values, self.bias, *matrix, size, False)

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation"
        settings = "".join(f"{name}={getattr(self, name)!r}, " for name in names)
        return f"{self.in_channels}, {self.out_channels}, {settings}{super().extra_repr()}"


class Conv1d(Convolution):
    """A `torch.nn.Conv1d` whose channels are connected in blocks.

    Its input is `[batch, in_channels, length]`.
    """

    _dense_class, _axes = nn.Conv1d, 1


class Conv2d(Convolution):
    """A `torch.nn.Conv2d` whose channels are connected in blocks.

    Its input is `[batch, in_channels, height, width]`.
    """

    _dense_class, _axes = nn.Conv2d, 2


class Conv3d(Convolution):
    """A `torch.nn.Conv3d` whose channels are connected in blocks.

    Its input is `[batch, in_channels, depth, height, width]`.
    """

    _dense_class, _axes = nn.Conv3d, 3


class ConvTranspose1d(Convolution):
    """A `torch.nn.ConvTranspose1d` whose channels are connected in blocks.

    Its input is `[batch, in_channels, length]`.
    """

    _dense_class, _axes, transposed = nn.ConvTranspose1d, 1, True


class ConvTranspose2d(Convolution):
    """A `torch.nn.ConvTranspose2d` whose channels are connected in blocks.

    Its input is `[batch, in_channels, height, width]`.
    """

    _dense_class, _axes, transposed = nn.ConvTranspose2d, 2, True


class ConvTranspose3d(Convolution):
    """A `torch.nn.ConvTranspose3d` whose channels are connected in blocks.

    Its input is `[batch, in_channels, depth, height, width]`.
    """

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
    """Our class for one of PyTorch's convolutions, or None for any other module."""
    return next((cls for cls in _CLASSES if isinstance(module, cls._dense_class)), None)


def weight_by_tap(dense: Any) -> Tensor:
    """A PyTorch convolution's weight as [out, in, tap], with zeros between its groups."""
    weight: Tensor = dense.weight.flatten(2)
    if dense.groups > 1:
        taps = weight.unflatten(0, (dense.groups, -1)).unbind(3)
        weight = torch.stack([torch.block_diag(*tap) for tap in taps], 2)
    return weight.transpose(0, 1) if dense.transposed else weight
