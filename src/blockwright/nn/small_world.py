"""The deep multiplicative LSTM of Gray, Radford and Kingma (2017)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from blockwright.core.arguments import as_int
from blockwright.layout import Layout
from blockwright.nn import init
from blockwright.nn.layer import Device, require_layout
from blockwright.nn.linear import Linear
from blockwright.nn.lstm import GateNorm
from blockwright.nn.recurrent import Recurrent, State, Step
from blockwright.nn.reuse import Reused


class _Cell(nn.Module):
    def __init__(
        self, inputs: int, layout: Layout, depth: int, device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        width = layout.shape[0]

        def sparse(own: Layout) -> Linear:
            return init.identity_(
                Linear(width, own.shape[0], own, False, device=device, dtype=dtype)
            )

        def norms(count: int) -> nn.ModuleList:
            return nn.ModuleList(
                nn.LayerNorm(width, device=device, dtype=dtype) for _ in range(count)
            )

        rows = (np.arange(4)[:, None] * layout.grid[0] + layout.block_rows).ravel()
        stacked = Layout.from_indices(
            rows, np.tile(layout.block_cols, 4), (4 * width, width), layout.block
        )
        self.entry = nn.Linear(inputs, 2 * width, False, device, dtype)
        self.entry_norms, self.norms = norms(2), norms(depth)
        self.layers = nn.ModuleList(sparse(layout) for _ in range(depth))
        self.gates, self.gate_norm = sparse(stacked), GateNorm(width, device, dtype)

    def forward(self, x: Tensor, rows: Sequence[int]) -> Step:
        pairs = zip(self.entry_norms, self.entry(x).chunk(2, 1), strict=True)
        factors, terms = (norm(own).split(list(rows)) for norm, own in pairs)
        layers, gates = [Reused(own, rows) for own in self.layers], Reused(self.gates, rows)

        def step(time: int, h: Tensor, c: Tensor) -> State:
            for depth, (layer, norm) in enumerate(zip(layers, self.norms, strict=True)):
                h = norm(layer(time, h))
                h = (
                    h * factors[time]
                    if depth == 0
                    else (h + terms[time] if depth == 1 else h).relu()
                )
            return self.gate_norm(gates(time, h), c)  # type: ignore[no-any-return]

        return step


class SmallWorldLSTM(Recurrent):
    """An LSTM whose state passes through `depth` sparse layers in each time step, so that it mixes.

    All have the square `layout`, start as the identity, and are followed by layer norm. The input
    multiplies the first one's result and adds to the second's. It is called as `LSTM` is.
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
        self.cells = nn.ModuleList(
            [_Cell(input_size, layout, as_int(depth, "depth", 2), device, dtype)]
        )
