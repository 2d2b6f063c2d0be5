"""The deep multiplicative LSTM of Gray, Radford and Kingma (2017)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from blockwright.core.arguments import as_int
from blockwright.interop import compat
from blockwright.layout import Layout
from blockwright.nn import init
from blockwright.nn.layer import Device, require_layout
from blockwright.nn.linear import Linear
from blockwright.nn.lstm import GateNorm
from blockwright.nn.recurrent import Recurrent, State, StepFunction
from blockwright.nn.reuse import Reused, can_batch_gradient
from blockwright.ops.norm import NormOptions, fused_norm
from blockwright.ops.small_world import NormedProduct, run_sequence


def _fusing_options(norm: nn.Module, depth: int) -> NormOptions | None:
    """How the norm at this depth is fused with what follows it, or None if it cannot be."""
    if type(norm) is not nn.LayerNorm or norm.bias is None or compat.runs_hooks(norm):
        return None
    return NormOptions(1, ("mul", "add", None)[min(depth, 2)], depth > 0, norm.eps)


def _normalise(
    norm: Any, x: Tensor, zeros: Tensor | None, other: Tensor | None, depth: int
) -> Tensor:
    """The first layer's result is multiplied by `other`. Later ones add any, and end in a relu."""
    if options := _fusing_options(norm, depth):
        return fused_norm(x, norm.weight, norm.bias, options, other, zeros)
    y: Tensor = norm(x if zeros is None else x + zeros.to(x.dtype))
    if other is not None:
        y = y + other if depth else y * other
    return y.relu() if depth else y


class _SmallWorldCell(nn.Module):
    def __init__(
        self, inputs: int, layout: Layout, depth: int, device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        width = layout.shape[0]

        def make_layer(pattern: Layout) -> Linear:
            layer = Linear(width, pattern.shape[0], pattern, False, device=device, dtype=dtype)
            return init.identity_(layer)

        def make_norms(count: int) -> nn.ModuleList:
            return nn.ModuleList(
                nn.LayerNorm(width, device=device, dtype=dtype) for _ in range(count)
            )

        rows = (np.arange(4)[:, None] * layout.grid[0] + layout.block_rows).ravel()
        cols = np.tile(layout.block_cols, 4)
        stacked = Layout.from_indices(rows, cols, (4 * width, width), layout.block)
        self.entry = nn.Linear(inputs, 2 * width, False, device, dtype)
        self.entry_norms, self.norms = make_norms(2), make_norms(depth)
        self.layers = nn.ModuleList(make_layer(layout) for _ in range(depth))
        self.gates, self.gate_norm = make_layer(stacked), GateNorm(width, device, dtype)

    def _project(self, x: Tensor) -> list[Tensor]:
        pairs = zip(self.entry_norms, self.entry(x).chunk(2, 1), strict=True)
        return [norm(half) for norm, half in pairs]

    def _list_products(self, x: Tensor, h: Tensor, c: Tensor) -> list[NormedProduct] | None:
        """None unless nothing could tell a pass over the whole sequence from one by steps."""
        layers: list[Any] = [*self.layers, self.gates]
        norms: list[Any] = [*self.norms, self.gate_norm]
        options = [*map(_fusing_options, self.norms, range(len(self.norms))), NormOptions(4)]
        if not (
            compat.is_unobserved(x, h, c, *self.parameters())
            and all(
                one.is_cpu and one.dtype is torch.float32 for one in (x, h, c, *self.parameters())
            )
            and all(isinstance(one, Linear) and can_batch_gradient(one) for one in layers)
            and all(one.bias is None for one in layers)
            and type(self.gate_norm) is GateNorm
            and not (compat.runs_hooks(self) or compat.runs_hooks(self.gate_norm))
        ):
            return None
        products, width = [], h.shape[1]
        for layer, norm, fused in zip(layers, norms, options, strict=True):
            if fused is None or {norm.weight.shape, norm.bias.shape} != {(fused.segments * width,)}:
                return None
            if layer.layout.shape != (fused.segments * width, width):
                return None
            values = layer._effective_values()
            products.append(
                NormedProduct(layer.layout, fused, values, norm.weight, norm.bias, None)
            )
        return products

    def run_whole(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor] | None:
        """For sequences of one length: each step's output, and the last cell. None if it cannot."""
        if (products := self._list_products(x, h, c)) is None:
            return None
        length = len(x) // len(h)
        for n, other in enumerate(self._project(x)):
            products[n] = products[n]._replace(other=other.float().reshape(length, *h.shape))
        return run_sequence(products, length, h, c)

    def forward(self, x: Tensor, rows: Sequence[int]) -> StepFunction:
        factors, terms = (half.split(list(rows)) for half in self._project(x))
        layers, gates = [Reused(layer, rows) for layer in self.layers], Reused(self.gates, rows)

        def step(time: int, h: Tensor, c: Tensor) -> State:
            others = factors[time], terms[time], *[None] * (len(layers) - 2)
            for depth, (layer, norm, other) in enumerate(
                zip(layers, self.norms, others, strict=True)
            ):
                h = _normalise(norm, *layer._product_and_term(time, h), other, depth)
            sums, zeros = gates._product_and_term(time, h)
            return self.gate_norm(sums, c, zeros)  # type: ignore[no-any-return]

        return step


_Cell = _SmallWorldCell  # its name in the first release's pickles


class SmallWorldLSTM(Recurrent):
    """The deep multiplicative LSTM of Gray, Radford and Kingma (2017). It is called as `LSTM` is.

    In each time step the state passes through `depth` sparse layers, each followed by layer norm.
    With a small-world layout, every unit thus reaches every other. A dense projection of the input
    multiplies the first layer's result, and another is added to the second's. Four more sparse
    matrices make the gates. All the sparse ones start as the identity.

    Args:
        input_size: The size of the input.
        hidden_size: The size of the state, a multiple of the block's height.
        layout: The pattern of every sparse matrix, of shape `(hidden_size, hidden_size)`.
        depth: The number of sparse layers before the gates, at least 2.
        batch_first: Whether sequences are `[batch, length, size]`, and not `[length, batch, size]`.
        device, dtype: Those of the parameters.

    Attributes:
        cells: A list with the one cell. There is one layer and one direction.

    Raises:
        TypeError: `layout` is not a `bw.Layout`, or a size is not an int.
        ValueError: `layout` does not fit `hidden_size`, or a number is out of range.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        layout: Layout,
        *,
        depth: int = 5,
        batch_first: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, batch_first=batch_first)
        require_layout(layout, (hidden_size, hidden_size))
        if hidden_size % layout.block[0]:
            raise ValueError(
                f"hidden_size, {hidden_size}, must be a multiple of the block's height"
            )
        cell = _SmallWorldCell(input_size, layout, as_int(depth, "depth", 2), device, dtype)
        self.cells = nn.ModuleList([cell])

    def _run(self, data: Tensor, rows: Sequence[int], start: State) -> tuple[Tensor, State]:
        cell, (h, c) = self.cells[0], start
        have_one_length = not torch.compiler.is_compiling() and rows[0] == rows[-1] > 0
        if (
            have_one_length
            and type(cell) is _SmallWorldCell
            and (found := cell.run_whole(data, h[0], c[0]))
        ):
            return found[0].flatten(0, 1), (found[0][-1:].clone(), found[1][None].clone())
        return super()._run(data, rows, start)
