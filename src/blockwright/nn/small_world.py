"""The deep multiplicative LSTM of Gray, Radford and Kingma (2017)."""

from collections.abc import Sequence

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
from blockwright.nn.reuse import Reused
from blockwright.ops.norm import NormOptions, fused_norm


def _normalise(
    norm: nn.Module, x: Tensor, zeros: Tensor | None, other: Tensor | None, depth: int
) -> Tensor:
    """The first layer's result is multiplied by `other`. Later ones add any, and end in a relu."""
    if type(norm) is nn.LayerNorm and norm.bias is not None and not compat.has_hooks(norm):
        join = None if other is None else "add" if depth else "mul"
        return fused_norm(
            x, norm.weight, norm.bias, NormOptions(1, join, depth > 0, norm.eps), other, zeros
        )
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

    def forward(self, x: Tensor, rows: Sequence[int]) -> StepFunction:
        pairs = zip(self.entry_norms, self.entry(x).chunk(2, 1), strict=True)
        factors, terms = (norm(half).split(list(rows)) for norm, half in pairs)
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
