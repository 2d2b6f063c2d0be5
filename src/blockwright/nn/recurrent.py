"""Running recurrent cells over sequences, with the interface of `torch.nn.LSTM`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from blockwright.core.arguments import as_int, as_share

State = tuple[Tensor, Tensor]
StepFunction = Callable[[int, Tensor, Tensor], State]
"""From a time step's index and the last (h, c) to the next (h, c)."""


class Recurrent(nn.Module):
    """The loop over layers, directions and time steps.

    A subclass fills `cells`. Each is called with all the steps' inputs, `[rows, size]`, and the
    number of rows in each step, and returns a `StepFunction`.

    Attributes:
        input_size, hidden_size, num_layers, batch_first, dropout, bidirectional, proj_size: As in
            `torch.nn.LSTM`.
    """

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
        """Do nothing. Code that was written for `torch.nn.LSTM` calls this."""

    def forward(self, input: Tensor | PackedSequence, hx: State | None = None) -> tuple[Any, State]:
        """Run over a sequence, as `torch.nn.LSTM` does.

        There is no second derivative. Compiling or exporting unrolls the steps, and so fixes their
        number.

        Args:
            input: `[length, batch, input_size]`, or with `batch_first`, `[batch, length,
                input_size]`. It may also be `[length, input_size]`, or a `PackedSequence`.
            hx: The initial `(h, c)`, each `[layers x directions, batch, size]`, without the batch
                axis if `input` has none. The default is zeros.

        Returns:
            The last layer's output at every step, arranged as `input` is, and the final `(h, c)`.

        Raises:
            TypeError: `input` is neither a tensor nor a `PackedSequence`.
            ValueError: `input` or `hx` has the wrong shape, or there is no time step.
        """
        if isinstance(input, PackedSequence):
            self._check_input(input.data, (2,))
            rows = input.batch_sizes.tolist()
            state = self._initial_state(hx, input.data, rows[0])
            data, state = self._run(input.data, rows, _reorder_batch(state, input.sorted_indices))
            return PackedSequence(data, *input[1:]), _reorder_batch(state, input.unsorted_indices)
        self._check_input(input, (2, 3))
        is_batch = input.dim() == 3
        x = input.transpose(0, 1) if is_batch and self.batch_first else input
        x = x if is_batch else x[:, None]
        if not x.shape[0]:
            raise ValueError(f"input has shape {tuple(input.shape)}, and so no time step")
        state = self._initial_state(hx, x, x.shape[1] if is_batch else None)
        data, (h, c) = self._run(x.flatten(0, 1), [x.shape[1]] * x.shape[0], state)
        if not is_batch:
            return data, (h[:, 0], c[:, 0])
        y = data.unflatten(0, x.shape[:2])
        return y.transpose(0, 1) if self.batch_first else y, (h, c)

    def _check_input(self, x: Tensor, dims: Sequence[int]) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"input must be a tensor or a PackedSequence, got {type(x).__name__}")
        if x.dim() not in dims or x.shape[-1] != self.input_size:
            raise ValueError(
                f"input has shape {tuple(x.shape)}, but needs {' or '.join(map(str, dims))} "
                f"dimensions, with {self.input_size} in the last"
            )

    def _initial_state(self, hx: State | None, like: Tensor, batch: int | None) -> State:
        leading = (len(self.cells),) if batch is None else (len(self.cells), batch)
        shapes = [(*leading, self.proj_size or self.hidden_size), (*leading, self.hidden_size)]
        if hx is None:
            hx = like.new_zeros(shapes[0]), like.new_zeros(shapes[1])
        if not isinstance(hx, tuple | list) or [getattr(part, "shape", 0) for part in hx] != shapes:
            raise ValueError("hx must be two tensors, of shapes {} and {}".format(*shapes))
        h, c = (part[:, None] if batch is None else part for part in hx)
        return h, c

    def _run(self, data: Tensor, rows: Sequence[int], start: State) -> tuple[Tensor, State]:
        final_states, directions = [], 1 + self.bidirectional
        for layer in range(self.num_layers):
            data, outputs = F.dropout(data, self.dropout, self.training) if layer else data, []
            for direction in range(directions):
                index = layer * directions + direction
                step = self.cells[index](data, rows)
                output, final = _scan(step, rows, start[0][index], start[1][index], direction > 0)
                outputs.append(output)
                final_states.append(final)
            data = torch.cat(outputs, 1) if self.bidirectional else outputs[0]
        h, c = map(torch.stack, zip(*final_states, strict=True))
        return data, (h, c)


def _reorder_batch(state: State, order: Tensor | None) -> State:
    return state if order is None else (state[0][:, order], state[1][:, order])


def _scan(
    step: StepFunction, rows: Sequence[int], h: Tensor, c: Tensor, backwards: bool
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
