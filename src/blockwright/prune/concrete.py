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
from blockwright.nn.hooks import replicas
from blockwright.nn.layer import SparseLayer
from blockwright.prune.report import set_note
from blockwright.prune.selection import Patterns
from blockwright.prune.training import keep_blocks, prepare_sparse_layers, scale_blocks, with_gate

_LOW, _HIGH = -0.1, 1.1
_LOGIT_EPS = 1e-6


def _average_over_ranks(layer: SparseLayer, grad: Tensor) -> Tensor:
    """The gates are outside the model, so its data-parallel wrapper does not see them."""
    ranks = replicas.ranks_of(layer)
    return grad if ranks.size == 1 else ranks.sum(grad / ranks.size)


class HardConcreteGates(nn.Module):
    """Learns which blocks to keep, with a gate for each that can reach exactly 0 and 1.

    This is the L0 regularisation of Louizos, Welling and Kingma (2018). Give this module's
    parameters to the optimiser, add a multiple of `expected_density()` to the loss, and call
    `finish` at the end. The larger the multiple, the sparser the result. A gate is drawn at random
    while its layer is in training mode, and is deterministic in eval mode.

    The gates are not in the model's `state_dict`. A layer whose layout changes before `finish`
    raises `RuntimeError` when it is called. Dense linear layers and convolutions are replaced as
    `GradualPruner` replaces them, so make the optimiser afterwards.

    Args:
        model: The module whose layers get gates.
        temperature: The temperature of the distribution. At a lower one, more draws are 0 or 1.
        initial: The log-odds that every gate starts with.
        block: The block shape, for a model that has no sparse layer yet.
        include, exclude: Name patterns that choose the layers, as in `bw.sparsify`.

    Attributes:
        log_alphas: An `nn.ParameterList` with each layer's log-odds, one for each block.
        temperature: As given. It may be changed during training.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `temperature` is not positive, `initial` is not finite, a pattern matches no
            layer, or there is no layer to gate.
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
        self._layers = list(prepare_sparse_layers(model, block, include, exclude).values())
        self._layouts = [layer.layout for layer in self._layers]
        self.log_alphas = nn.ParameterList(
            torch.full((layer.layout.nnz,), float(initial), device=layer.values.device)
            for layer in self._layers
        )
        for layer, logits in zip(self._layers, self.log_alphas, strict=True):
            logits.register_hook(partial(_average_over_ranks, layer))
        self._hooks = [
            layer.register_forward_pre_hook(partial(self._add_gate, index), with_kwargs=True)
            for index, layer in enumerate(self._layers)
        ]

    def _gate(self, index: int, *, random: bool) -> Tensor:
        if not torch.compiler.is_compiling() and self._layers[index].layout != self._layouts[index]:
            raise RuntimeError("a layer's pattern has changed, so its gates no longer fit it")
        logits = self.log_alphas[index]
        if random:
            logits = (logits + torch.rand_like(logits).logit(_LOGIT_EPS)) / self.temperature
        return (torch.sigmoid(logits) * (_HIGH - _LOW) + _LOW).clamp(0, 1)

    def _add_gate(self, index: int, layer: SparseLayer, args: Any, kwargs: Any) -> Any:
        return with_gate(layer, args, kwargs, self._gate(index, random=layer.training))

    def expected_density(self) -> Tensor:
        """Compute the penalty to add to the loss.

        Returns:
            A differentiable scalar: the expected share of the layers' dense weights whose gates
            are open.
        """
        shift, open_weights, weights = self.temperature * math.log(-_LOW / _HIGH), [], 0
        for layer, layout, logits in zip(self._layers, self._layouts, self.log_alphas, strict=True):
            size = math.prod(layout.block) * layer._taps
            open_weights.append(torch.sigmoid(logits - shift).sum() * size)
            weights += math.prod(layout.grid) * size
        return torch.stack(open_weights).sum() / weights

    def finish(self, *optimizers: Optimizer) -> None:
        """Multiply the weights by their gates, drop the closed blocks, and remove the gates.

        The model then gives what it gave in eval mode. A layer whose gates are all closed keeps one
        block of zeros.

        Args:
            *optimizers: The optimisers whose state must follow the blocks.

        Raises:
            ValueError: A layer has weight normalisation, which would undo the gates' scaling.
            RuntimeError: A layer's layout has changed since the gates were made.
        """
        if any(layer.gain is not None for layer in self._layers):
            raise ValueError("remove weight normalisation first: it would undo the gates' scaling")
        with torch.no_grad():
            gates = [self._gate(index, random=False) for index in range(len(self._hooks))]
            for layer, gate, hook in zip(self._layers, gates, self._hooks, strict=False):
                gate = replicas.ranks_of(layer).on_first(shards.gather_whole(gate).clone)
                kept = gate > 0
                kept[:1] |= ~kept.any()  # as zeros, since some optimisers fail on an empty tensor
                keep_blocks(layer, kept, optimizers)
                scale_blocks(layer, gate[kept])
                set_note(layer, "pruned by hard-concrete gates")
                hook.remove()
        self._hooks = []
