"""Hard-concrete gates (Louizos, Welling and Kingma 2018): learning which blocks to keep."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from blockwright.core.arguments import as_number
from blockwright.interop import shards
from blockwright.layout.geometry import BlockLike
from blockwright.nn import Linear
from blockwright.nn.hooks import replicas
from blockwright.prune.report import leave_note
from blockwright.prune.selection import Patterns
from blockwright.prune.trainable import keep_blocks, scale_blocks, sparse_layers, with_gate

_LOW, _HIGH = -0.1, 1.1
_EDGE = 1e-6


def _averaged(layer: Linear, grad: Tensor) -> Tensor:
    """The gates are outside the model, so its data-parallel wrapper does not see them."""
    ranks = replicas.ranks_of(layer)
    return grad if ranks.size == 1 else ranks.sum(grad / ranks.size)


class HardConcreteGates(nn.Module):
    """A learned gate for each block of `model`'s sparse layers, which can reach exactly 0 and 1.

    Give its parameters to the optimiser, add a multiple of `expected_density()` to the loss, and
    call `finish` at the end. A gate is drawn at random while its layer is in training mode. A model
    with no sparse layer gets ones with every `block` present, so make the optimiser afterwards.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        temperature: float = 2 / 3,
        initial: float = 3.0,
        block: BlockLike = (16, 1),
        include: Patterns = None,
        exclude: Patterns = None,
    ) -> None:
        super().__init__()
        if not as_number(temperature, "temperature") or not math.isfinite(initial):
            raise ValueError(
                f"temperature must be positive and initial finite, got {temperature} and {initial}"
            )
        self.temperature = temperature
        self._layers = list(sparse_layers(model, block, include, exclude).values())
        self._layouts = [layer.layout for layer in self._layers]
        self.log_alphas = nn.ParameterList(
            torch.full((layer.layout.nnz,), float(initial), device=layer.values.device)
            for layer in self._layers
        )
        for layer, logits in zip(self._layers, self.log_alphas, strict=True):
            logits.register_hook(partial(_averaged, layer))
        self._hooks = [
            layer.register_forward_pre_hook(partial(self._add_gate, number), with_kwargs=True)
            for number, layer in enumerate(self._layers)
        ]

    def _gate(self, number: int, *, random: bool) -> Tensor:
        if (
            not torch.compiler.is_compiling()
            and self._layers[number].layout != self._layouts[number]
        ):
            raise RuntimeError("a layer's pattern has changed, so its gates no longer fit it")
        logits = self.log_alphas[number]
        if random:
            logits = (logits + torch.rand_like(logits).logit(_EDGE)) / self.temperature
        return (torch.sigmoid(logits) * (_HIGH - _LOW) + _LOW).clamp(0, 1)

    def _add_gate(self, number: int, layer: Linear, args: Any, kwargs: Any) -> Any:
        return with_gate(args, kwargs, self._gate(number, random=layer.training))

    def expected_density(self) -> Tensor:
        """The share of the layers' weights whose gates are open, on average. Differentiable."""
        shift, open_weights, weights = self.temperature * math.log(-_LOW / _HIGH), [], 0
        for layout, logits in zip(self._layouts, self.log_alphas, strict=True):
            open_weights.append(torch.sigmoid(logits - shift).sum() * math.prod(layout.block))
            weights += math.prod(layout.grid + layout.block)
        return torch.stack(open_weights).sum() / weights

    def finish(self, *optimizers: Optimizer) -> None:
        """Fold the gates into the weights and drop the closed blocks. Outputs stay as in eval."""
        if any(layer.gain is not None for layer in self._layers):
            raise ValueError("remove weight normalisation first: it would undo the gates' scaling")
        with torch.no_grad():
            gates = [self._gate(number, random=False) for number in range(len(self._hooks))]
            for layer, gate, hook in zip(self._layers, gates, self._hooks, strict=False):
                gate = replicas.ranks_of(layer).first(shards.gather_whole(gate).clone)
                kept = gate > 0
                kept[:1] |= ~kept.any()  # as zeros, since some optimisers fail on an empty tensor
                keep_blocks(layer, kept, optimizers)
                scale_blocks(layer, gate[kept])
                leave_note(layer, "pruned by hard-concrete gates")
                hook.remove()
        self._hooks = []
