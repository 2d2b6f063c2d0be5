"""Mixtures of experts."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from blockwright.core.arguments import as_int, as_share
from blockwright.layout import Layout, patterns
from blockwright.layout.geometry import BlockLike, as_block
from blockwright.nn.layer import Device
from blockwright.nn.stacked import StackedLinear, stacked_shape
from blockwright.ops.activations import UNFUSED
from blockwright.ops.checks import check_are_tensors
from blockwright.ops.grouped.routing import run_experts

Activation = str | Callable[[Tensor], Tensor]


def activate(sums: Tensor, activation: Activation, *, gated: bool) -> Tensor:
    """With a gate, the first half of the last axis is activated, and multiplies the second."""
    function = UNFUSED[activation] if isinstance(activation, str) else activation
    if not gated:
        return function(sums)
    gate, values = sums.chunk(2, -1)
    return function(gate) * values


def stack_layouts(layouts: list[Layout]) -> Layout:
    """Of one shape and block. Each begins on a new block row."""
    (outs, ins), block = layouts[0].shape, layouts[0].block
    counts = np.concatenate([np.diff(layout.row_starts) for layout in layouts])
    cols = np.concatenate([layout.block_cols for layout in layouts])
    shape = stacked_shape(len(layouts), outs, ins, block[0])
    return Layout.from_compressed(np.r_[0, np.cumsum(counts)], cols, shape, block)


class Experts(nn.Module):
    """Feed-forward networks, of which each token goes through those that a router chose for it.

    Tokens are sorted by expert, and each layer is one grouped product. No token is dropped or
    padded. It is called as the experts of transformers' models are, and `bw.sparsify` puts it in
    their place. `MixtureOfExperts` adds a router.

    Args:
        up: The first layers. With twice as many outputs as `down` has inputs, the experts are
            gated: the first half goes through the activation, and multiplies the second.
        down: The second layers.
        activation: A name that `bw.nn.Linear` takes, or any function or module.

    Attributes:
        up, down, activation: As given.
        gated: Whether the experts are gated.

    Raises:
        TypeError: A layer is not a `StackedLinear`.
        ValueError: The layers do not fit each other, or the activation is unknown.
    """

    def __init__(
        self, up: StackedLinear, down: StackedLinear, activation: Activation = "silu"
    ) -> None:
        super().__init__()
        if not (isinstance(up, StackedLinear) and isinstance(down, StackedLinear)):
            raise TypeError("up and down must each be a blockwright.nn.StackedLinear")
        if up.experts != down.experts or up.out_features / down.in_features not in (1, 2):
            raise ValueError(f"down ({down.extra_repr()}) cannot follow up ({up.extra_repr()})")
        if not callable(activation) and activation not in UNFUSED:
            raise ValueError(f"activation must be one of {', '.join(UNFUSED)}, got {activation!r}")
        self.up, self.down, self.activation = up, down, activation
        self.gated = up.out_features != down.in_features

    def _activate(self, sums: Tensor) -> Tensor:
        return activate(sums, self.activation, gated=self.gated)

    def forward(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """Apply each token's experts, and sum their results.

        Args:
            x: The tokens, `[tokens, features]`.
            choices: The numbers of each token's experts, `[tokens, top_k]`.
            weights: The factor on each of their results, `[tokens, top_k]`.

        Returns:
            `[tokens, features]`.

        Raises:
            TypeError: `x` has, outside autocast, another dtype than the layers.
            ValueError: The shapes do not agree.
        """
        layers = self.up._as_operand(), self.down._as_operand()
        return run_experts(x, choices, weights, layers, self._activate)


class MixtureOfExperts(nn.Module):
    """A feed-forward layer in which a router sends each token through `top_k` of many experts.

    It is dropless: an expert takes as many tokens as choose it. It has gradients of every order,
    works under autocast and `torch.compile`, and never waits for a GPU. Add a small multiple of
    `balancing_loss()` to the loss, such as 0.01, or a few experts may come to get every token.

    Args:
        features: The size of the input's and the output's last axis.
        hidden: The number of hidden units in each expert.
        experts: How many there are.
        top_k: How many each token goes through.
        gated: Whether each expert is a gated unit, such as SwiGLU, or a plain two-layer network.
        activation: A name that `bw.nn.Linear` takes, or any function or module.
        shared: The number of hidden units in a further expert, which every token goes through.
        normalize: Whether the chosen experts' probabilities are scaled to add up to 1. With a
            `top_k` of 1 they never are, since the router would then get no gradient.
        bias: Whether the experts have biases.
        density: The share of each expert's blocks that are present. They are drawn at random,
            following `torch.manual_seed`.
        block: The shape of those blocks. 16x1 suits sparse experts on a CPU.
        device, dtype: Those of the parameters.

    Attributes:
        router: The `torch.nn.Linear` that gives each token a logit for each expert.
        experts: The `Experts`.
        shared_up, shared_down: The shared expert's two `torch.nn.Linear` layers, or None.
        top_k, normalize: As given.

    Raises:
        TypeError: A size is not an int.
        ValueError: A number is out of range, or the activation is unknown.
    """

    def __init__(
        self,
        features: int,
        hidden: int,
        experts: int,
        *,
        top_k: int = 2,
        gated: bool = True,
        activation: Activation = "silu",
        shared: int = 0,
        normalize: bool = True,
        bias: bool = False,
        density: float = 1.0,
        block: BlockLike = 32,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        features, hidden = as_int(features, "features", 1), as_int(hidden, "hidden", 1)
        self.top_k = as_int(top_k, "top_k", 1, as_int(experts, "experts", 1))
        self.normalize, halves = bool(normalize), 2 if gated else 1
        block, density = as_block(block), as_share(density, "density")
        options: Any = {"device": device, "dtype": dtype}

        def make_layer(ins: int, outs: int) -> StackedLinear:
            seeds = torch.randint(2**62, (experts,), device="cpu").tolist()
            layouts = [patterns.random((outs, ins), block, density, seed=seed) for seed in seeds]
            return StackedLinear(experts, ins, outs, stack_layouts(layouts), bias, **options)

        self.router = nn.Linear(features, experts, False, **options)
        layers = make_layer(features, halves * hidden), make_layer(hidden, features)
        self.experts = Experts(*layers, activation)
        has_shared = as_int(shared, "shared", 0) > 0
        self.shared_up = (
            nn.Linear(features, halves * shared, bias, **options) if has_shared else None
        )
        self.shared_down = nn.Linear(shared, features, bias, **options) if has_shared else None
        self._last_routing: tuple[Tensor, Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        """Route the tokens, and apply their experts.

        Args:
            x: The input, `[..., features]`.

        Returns:
            A tensor of the same shape.

        Raises:
            TypeError: `x` is not a tensor.
            ValueError: Its last axis has another size.
        """
        check_are_tensors(x=x)
        features = self.experts.up.in_features
        if not x.dim() or x.shape[-1] != features:
            raise ValueError(f"x has shape {tuple(x.shape)}, but its last axis must be {features}")
        tokens = x.reshape(-1, features)
        logits = self.router(tokens)
        probabilities = logits.softmax(-1, torch.promote_types(logits.dtype, torch.float32))
        weights, choices = probabilities.topk(self.top_k)
        if self.normalize and self.top_k > 1:
            weights = weights / weights.sum(-1, keepdim=True)
        if not torch.compiler.is_exporting():
            self._last_routing = probabilities, choices
        y: Tensor = self.experts(tokens, choices, weights)
        if self.shared_up is not None and self.shared_down is not None:
            y = y + self.shared_down(self.experts._activate(self.shared_up(tokens)))
        return y.view(x.shape)

    def balancing_loss(self, mask: Tensor | None = None) -> Tensor:
        """Compute the loss of Switch Transformer (Fedus, Zoph and Shazeer, 2021) for the last call.

        It is the number of experts times the sum, over them, of each one's share of the choices
        times its mean probability. So it is 1 if the load is even, and more otherwise. That of
        transformers is `top_k` times this.

        Args:
            mask: Which of the call's tokens count, in the shape of `x` without its last axis. The
                default is all of them.

        Returns:
            A scalar, whose gradient reaches the router.

        Raises:
            RuntimeError: There was no call, or the layer trains and its call had no gradients.
            ValueError: `mask` has another number of tokens.
        """
        if self._last_routing is None:
            raise RuntimeError("the balancing loss is that of the last call, and there was none")
        probabilities, choices = self._last_routing
        if (
            torch.is_grad_enabled()
            and self.training
            and self.router.weight.requires_grad
            and not probabilities.requires_grad
        ):
            raise RuntimeError(
                "the last call recorded no gradients, so this loss would have none; "
                "under checkpointing, give use_reentrant=False"
            )
        if mask is not None and mask.numel() != len(choices):
            raise ValueError(f"mask has {mask.numel()} tokens, but the call had {len(choices)}")
        counted = probabilities.new_ones(len(choices)) if mask is None else mask.flatten() != 0
        shares = (counted / counted.sum().clamp_min(1)).to(probabilities)[:, None]
        chosen = torch.zeros_like(probabilities).scatter(1, choices, 1 / self.top_k)
        load, mean = ((by_token * shares).sum(0) for by_token in (chosen, probabilities))
        return (load * mean).sum() * probabilities.shape[1]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_last_routing": None}  # type: ignore[no-untyped-call,no-any-return]

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}, normalize={self.normalize}"
