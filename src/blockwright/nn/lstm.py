"""PyTorch's LSTM, with sparse weights."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from blockwright.layout import Layout, patterns
from blockwright.layout.geometry import BlockLike, Pair
from blockwright.nn.dense import dense_linear
from blockwright.nn.functional import segmented_layer_norm
from blockwright.nn.layer import Device
from blockwright.nn.linear import Linear
from blockwright.nn.recurrent import Recurrent, State, Step
from blockwright.nn.reuse import Reused
from blockwright.ops import lstm


class GateNorm(nn.Module):
    """Layer norm for each of the four gates. The forget gate starts open."""

    def __init__(self, width: int, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4 * width, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros_like(self.weight))
        self.bias.detach()[width : 2 * width] = 1

    def forward(self, sums: Tensor, cell: Tensor) -> State:
        """The output and the new cell."""
        scaled = segmented_layer_norm(sums, 4, self.weight)
        return lstm.gates(scaled, self.bias.expand_as(scaled), cell)


class Cell(nn.Module):
    def __init__(
        self, ih: nn.Module, hh: nn.Module, hr: nn.Module | None, norm: GateNorm | None
    ) -> None:
        super().__init__()
        self.ih, self.hh, self.hr, self.norm = ih, hh, hr, norm

    def forward(self, x: Tensor, rows: Sequence[int]) -> Step:
        recurrent = Reused(self.hh, rows, self.ih(x))
        project = None if self.hr is None else Reused(self.hr, rows)

        def step(time: int, h: Tensor, c: Tensor) -> State:
            if self.norm is None:
                h, c = lstm.gates(*recurrent._both_terms(time, h), c)
            else:
                h, c = self.norm(recurrent(time, h), c)
            return h if project is None else project(time, h), c

        return step


class LSTM(Recurrent):
    """`torch.nn.LSTM`, whose matrices each have the share `density` of their blocks.

    Or `pattern` is called with each matrix's shape, and returns its layout. `layer_norm`
    normalises each gate. `cells[layer * directions + direction]` holds the layers `ih` and `hh`,
    and with a `proj_size`, `hr`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        density: float | None = None,
        block: BlockLike = (16, 1),
        pattern: Callable[[Pair], Layout] | None = None,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(
            input_size, hidden_size, num_layers, batch_first, dropout, bidirectional, proj_size
        )
        if density is not None and pattern is not None:
            raise ValueError("give a density or a pattern, not both")
        if pattern is not None and not callable(pattern):
            raise TypeError(
                f"pattern must make a Layout from a shape, got {type(pattern).__name__}"
            )
        self.bias = bool(bias)

        def layer(ins: int, outs: int, has_bias: bool) -> Linear:
            if pattern is None:
                seed = int(torch.randint(2**62, (), device="cpu"))
                share = 1 if density is None else density
                layout = patterns.random((outs, ins), block, share, seed=seed)
            else:
                layout = pattern((outs, ins))
            return Linear(ins, outs, layout, has_bias, device=device, dtype=dtype)

        directions, outs = 1 + self.bidirectional, proj_size or hidden_size
        self.cells = nn.ModuleList(
            Cell(
                layer(input_size if own < directions else directions * outs, 4 * hidden_size, bias),
                layer(outs, 4 * hidden_size, bias),
                layer(hidden_size, proj_size, False) if proj_size else None,
                GateNorm(hidden_size, device, dtype) if layer_norm else None,
            )
            for own in range(num_layers * directions)
        )

    @classmethod
    def from_dense(cls, lstm: nn.LSTM) -> Self:
        """A copy whose layers are `torch.nn.Linear`, ready for `bw.sparsify`."""
        if not isinstance(lstm, nn.LSTM):
            raise TypeError(f"lstm must be a torch.nn.LSTM, got {type(lstm).__name__}")
        settings = lstm.bias, lstm.batch_first, lstm.dropout, lstm.bidirectional, lstm.proj_size
        sizes = lstm.input_size, lstm.hidden_size, lstm.num_layers
        made = cls(*(*sizes, *settings), device="meta", density=0)

        def copy(name: str) -> Any:
            own = getattr(lstm, name, None)
            return None if own is None else own.detach().clone().requires_grad_(own.requires_grad)

        for number, cell in enumerate(made.cells):
            layer, direction = divmod(number, 1 + lstm.bidirectional)
            for name in ("ih", "hh", "hr")[: 2 + bool(lstm.proj_size)]:
                key = f"{name}_l{layer}" + "_reverse" * direction
                setattr(cell, name, dense_linear(copy(f"weight_{key}"), copy(f"bias_{key}")))
        return made.train(lstm.training)
