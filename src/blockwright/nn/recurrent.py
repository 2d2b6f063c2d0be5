"""Running recurrent cells over sequences, with the interface of `torch.nn.LSTM`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from blockwright.core.arguments import as_int, as_share

State = tuple[Tensor, Tensor]
Step = Callable[[int, Tensor, Tensor], State]
"""From a time step's number, output and cell to the next two."""


class Recurrent(nn.Module):
    """`cells` has one for each layer and direction. From all the inputs, it makes a `Step`."""

    cells: nn.ModuleList

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
    ) -> None:
        super().__init__()
        self.input_size = as_int(input_size, "input_size", 1)
        self.hidden_size = as_int(hidden_size, "hidden_size", 1)
        self.num_layers = as_int(num_layers, "num_layers", 1)
        self.proj_size = as_int(proj_size, "proj_size", 0, hidden_size - 1)
        self.batch_first, self.bidirectional = bool(batch_first), bool(bidirectional)
        self.dropout = as_share(dropout, "dropout")

    def flatten_parameters(self) -> None:
        """There is nothing to do. Code that was written for PyTorch's LSTM calls this."""

    def forward(self, input: Tensor | PackedSequence, hx: State | None = None) -> tuple[Any, State]:
        if isinstance(input, PackedSequence):
            self._check_input(input.data, (2,))
            rows = input.batch_sizes.tolist()
            state = _reordered(self._start(hx, input.data, rows[0]), input.sorted_indices)
            data, state = self._run(input.data, rows, state)
            return PackedSequence(data, *input[1:]), _reordered(state, input.unsorted_indices)
        self._check_input(input, (2, 3))
        is_batch = input.dim() == 3
        x = input.transpose(0, 1) if is_batch and self.batch_first else input
        x = x if is_batch else x[:, None]
        if not x.shape[0]:
            raise ValueError(f"input has shape {tuple(input.shape)}, and so no time step")
        state = self._start(hx, x, x.shape[1] if is_batch else None)
        data, (h, c) = self._run(x.flatten(0, 1), [x.shape[1]] * x.shape[0], state)
        if not is_batch:
            return data, (h[:, 0], c[:, 0])
        y = data.unflatten(0, x.shape[:2])
        return y.transpose(0, 1) if self.batch_first else y, (h, c)

    def _check_input(self, x: Tensor, ranks: Sequence[int]) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"input must be a tensor or a PackedSequence, got {type(x).__name__}")
        if x.dim() not in ranks or x.shape[-1] != self.input_size:
            raise ValueError(
                f"input has shape {tuple(x.shape)}, but needs {' or '.join(map(str, ranks))} "
                f"dimensions, with {self.input_size} in the last"
            )

    def _start(self, given: State | None, like: Tensor, batch: int | None) -> State:
        leading = (len(self.cells),) if batch is None else (len(self.cells), batch)
        shapes = [(*leading, own) for own in (self.proj_size or self.hidden_size, self.hidden_size)]
        if given is None:
            given = like.new_zeros(shapes[0]), like.new_zeros(shapes[1])
        if (
            not isinstance(given, tuple | list)
            or [getattr(own, "shape", 0) for own in given] != shapes
        ):
            raise ValueError("hx must be two tensors, of shapes {} and {}".format(*shapes))
        h, c = (own[:, None] if batch is None else own for own in given)
        return h, c

    def _run(self, data: Tensor, rows: Sequence[int], start: State) -> tuple[Tensor, State]:
        ends, directions = [], 1 + self.bidirectional
        for layer in range(self.num_layers):
            data, outputs = F.dropout(data, self.dropout, self.training) if layer else data, []
            for direction in range(directions):
                own = layer * directions + direction
                step = self.cells[own](data, rows)
                output, end = _scan(step, rows, start[0][own], start[1][own], bool(direction))
                outputs.append(output)
                ends.append(end)
            data = torch.cat(outputs, 1) if self.bidirectional else outputs[0]
        return data, (torch.stack([h for h, _ in ends]), torch.stack([c for _, c in ends]))


def _reordered(state: State, order: Tensor | None) -> State:
    return state if order is None else (state[0][:, order], state[1][:, order])


def _scan(
    step: Step, rows: Sequence[int], h: Tensor, c: Tensor, backwards: bool
) -> tuple[Tensor, State]:
    """The longest sequences come first, and those that a step does not reach keep their state."""
    outputs, times = [], range(len(rows))
    for time in reversed(times) if backwards else times:
        count = rows[time]
        if count == h.shape[0]:
            h, c = step(time, h, c)
            outputs.append(h)
        else:
            output, cell = step(time, h[:count], c[:count])
            h, c = torch.cat([output, h[count:]]), torch.cat([cell, c[count:]])
            outputs.append(output)
    return torch.cat(outputs[::-1] if backwards else outputs), (h, c)
