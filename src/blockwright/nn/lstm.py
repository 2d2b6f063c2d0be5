"""PyTorch's LSTM, with sparse weights."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from blockwright.layout import Layout, patterns
from blockwright.layout.geometry import BlockLike, Pair
from blockwright.nn.dense import copy_parameter, dense_linear
from blockwright.nn.layer import Device
from blockwright.nn.linear import Linear
from blockwright.nn.recurrent import Recurrent, State, StepFunction
from blockwright.nn.reuse import Reused
from blockwright.ops import lstm
from blockwright.ops.norm import NormOptions, fused_norm


class GateNorm(nn.Module):
    """Layer norm for each of the four gates. The forget gate starts open."""

    def __init__(self, width: int, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4 * width, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros_like(self.weight))
        self.bias.detach()[width : 2 * width] = 1

    def forward(self, sums: Tensor, cell: Tensor, zeros: Tensor | None = None) -> State:
        """The output and the new cell. `zeros` is as `fused_norm` takes it."""
        return lstm.gates(
            fused_norm(sums, self.weight, self.bias, NormOptions(4), zeros=zeros), None, cell
        )


class Cell(nn.Module):
    """One layer in one direction, under PyTorch's names for its three matrices."""

    def __init__(
        self, ih: nn.Module, hh: nn.Module, hr: nn.Module | None, norm: GateNorm | None
    ) -> None:
        super().__init__()
        self.ih, self.hh, self.hr, self.norm = ih, hh, hr, norm

    def forward(self, x: Tensor, rows: Sequence[int]) -> StepFunction:
        recurrent = Reused(self.hh, rows, self.ih(x))
        project = None if self.hr is None else Reused(self.hr, rows)

        def step(time: int, h: Tensor, c: Tensor) -> State:
            if self.norm is None:
                h, c = lstm.gates(*recurrent._product_and_term(time, h), c)
            else:
                h, c = self.norm(recurrent(time, h), c)
            return h if project is None else project(time, h), c

        return step


class LSTM(Recurrent):
    """A `torch.nn.LSTM` whose matrices are block-sparse.

    It takes and returns what PyTorch's does, packed sequences included. The gates are one kernel,
    and each matrix gets its gradient from one product over all time steps. Weights start as a
    `bw.nn.Linear`'s do, by their number of inputs, where PyTorch goes by the hidden size.

    Args:
        input_size, hidden_size: The sizes of the input and of the cell state.
        num_layers: The number of stacked layers.
        bias: Whether the layers `ih` and `hh` have biases.
        batch_first: Whether sequences are `[batch, length, size]`, and not `[length, batch, size]`.
        dropout: The share to drop between layers, in training mode.
        bidirectional: Whether each layer also runs backwards.
        proj_size: If not 0, the size that the output is projected to. It is below `hidden_size`.
        device, dtype: Those of the parameters.
        density: The share of each matrix's blocks that are present. They are drawn at random,
            following `torch.manual_seed`. The default is all of them.
        block: The shape of those blocks.
        pattern: In place of `density` and `block`, a function from a matrix's `(out, in)` to its
            `bw.Layout`.
        layer_norm: Whether to normalise each gate, with a gain and a bias. The forget gate's bias
            then starts at 1.

    Attributes:
        bias: Whether the layers have biases.
        cells: `cells[layer * directions + direction]` holds the sparse layers `ih` and `hh`, and
            with a `proj_size`, `hr`. The gates' rows are in PyTorch's order: input, forget, update,
            output.

    Raises:
        TypeError: A size is not an int, or `pattern` is not a function.
        ValueError: A number is out of range, or both `density` and `pattern` are given.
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

        def make_layer(ins: int, outs: int, has_bias: bool) -> Linear:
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
                make_layer(directions * outs if depth else input_size, 4 * hidden_size, bias),
                make_layer(outs, 4 * hidden_size, bias),
                make_layer(hidden_size, proj_size, False) if proj_size else None,
                GateNorm(hidden_size, device, dtype) if layer_norm else None,
            )
            for depth in range(num_layers)
            for _ in range(directions)
        )

    @classmethod
    def from_dense(cls, lstm: nn.LSTM) -> Self:
        """Make a copy of PyTorch's LSTM for `bw.sparsify`, which does not look inside the original.

        Args:
            lstm: A `torch.nn.LSTM`. It is not changed.

        Returns:
            A module that computes the same. Its layers are `torch.nn.Linear` until they are pruned.

        Raises:
            TypeError: `lstm` is another kind of module.
        """
        if not isinstance(lstm, nn.LSTM):
            raise TypeError(f"lstm must be a torch.nn.LSTM, got {type(lstm).__name__}")
        settings = lstm.bias, lstm.batch_first, lstm.dropout, lstm.bidirectional, lstm.proj_size
        sizes = lstm.input_size, lstm.hidden_size, lstm.num_layers
        module = cls(*(*sizes, *settings), device="meta", density=0)
        for number, cell in enumerate(module.cells):
            layer, direction = divmod(number, 1 + lstm.bidirectional)
            for name in ("ih", "hh", "hr")[: 2 + bool(lstm.proj_size)]:
                key = f"{name}_l{layer}" + "_reverse" * direction
                weight, bias = getattr(lstm, f"weight_{key}"), getattr(lstm, f"bias_{key}", None)
                setattr(cell, name, dense_linear(copy_parameter(weight), copy_parameter(bias)))
        return module.train(lstm.training)
