"""PyTorch's recurrent layers as one operator each, since its tracer would unroll their steps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_KINDS: dict[Any, str] = {
    torch.lstm: "lstm",
    torch.gru: "gru",
    torch.rnn_tanh: "tanh",
    torch.rnn_relu: "relu",
}


@torch.library.custom_op("blockwright::recurrent", mutates_args=())
def _recurrent(
    x: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    kind: str,
    has_bias: bool,
    backwards: bool,
) -> list[Tensor]:
    """One direction of one layer. It exists only to be traced."""
    raise NotImplementedError


@_recurrent.register_fake
def _(x: Tensor, states: list[Tensor], *_: Any) -> list[Tensor]:
    outputs = x.new_empty(*x.shape[:2], states[0].shape[-1])
    return [outputs, *(state.new_empty(state.shape) for state in states)]


def _run_layers(kind: str, x: Tensor, start: Any, weights: Sequence[Tensor], *options: Any) -> Any:
    has_bias, layers, _, _, is_bidirectional, batch_first = options
    x, states = x.transpose(0, 1) if batch_first else x, start if kind == "lstm" else [start]
    directions, ends = 1 + is_bidirectional, []
    count = len(weights) // (layers * directions)
    for layer in range(layers):
        outputs = []
        for number in range(layer * directions, (layer + 1) * directions):
            own, firsts = weights[number * count :][:count], [state[number] for state in states]
            y, *last = _recurrent(x, firsts, list(own), kind, has_bias, number % directions == 1)
            outputs.append(y)
            ends.append(last)
        x = torch.cat(outputs, 2)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*ends, strict=True))


class WholeRecurrence(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A packed sequence has its batch sizes where the others have their weights.
        if function in _KINDS and not kwargs and isinstance(args[3], bool):
            return _run_layers(_KINDS[function], *args)
        return function(*args, **(kwargs or {}))
