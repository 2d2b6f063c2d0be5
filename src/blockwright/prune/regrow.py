"""Training at a fixed sparsity while the pattern moves: SET and RigL."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from blockwright.core.arguments import as_int, as_number
from blockwright.interop.ranks import ALONE, Ranks
from blockwright.layout import Layout
from blockwright.nn.conv import Convolution
from blockwright.nn.hooks import replicas
from blockwright.nn.layer import SparseLayer
from blockwright.nn.relayout import flat_block_indices, set_layout
from blockwright.ops import activations
from blockwright.prune.rows import PatchSampler
from blockwright.prune.selection import Patterns
from blockwright.prune.training import block_sums, check_optimizers, prepare_sparse_layers

_GROWTHS = ("sketch", "max", "l2")
_SKETCHES = 8


def _split_into_blocks(rows: Tensor, side: int) -> Tensor:
    """[rows, features] as [rows, blocks, side], in fp32."""
    rows = rows.detach().reshape(-1, rows.shape[-1]).float()
    return torch.unflatten(F.pad(rows, (0, -rows.shape[1] % side)), 1, (-1, side))


class GrowthScores:
    """For every block of a layer's grid, how large its gradient is. No dense gradient is formed.

    "sketch" reduces each block's inputs and outputs to a sum with random signs. The square of those
    sums' product is an unbiased estimate of the block's squared gradient. "max" and "l2" reduce
    them to a norm, as openai/blocksparse does, which gives an upper bound that ignores cancelling.
    """

    def __init__(
        self, layout: Layout, growth: str, rng: np.random.Generator, taps: int = 1
    ) -> None:
        self._block, self._kind = (layout.block[0], layout.block[1] * taps), growth
        count = min(_SKETCHES, max(math.prod(self._block) // 4, 1))
        self._signs = [
            torch.from_numpy(rng.choice([-1, 1], (count, blocks, side))).float()
            for blocks, side in zip(layout.grid, self._block, strict=True)
        ]
        self._sums: Tensor | None = None

    def add(self, x: Tensor, dy: Tensor) -> None:
        sides = [_split_into_blocks(t, side) for t, side in zip((dy, x), self._block, strict=True)]
        with torch.autocast(x.device.type, enabled=False):
            if self._kind == "sketch":
                pairs = zip(sides, self._signs, strict=True)
                outs, ins = (torch.einsum("nbi,sbi->snb", t, s.to(t)) for t, s in pairs)
            else:
                order = math.inf if self._kind == "max" else 2
                outs, ins = (torch.linalg.vector_norm(t, order, dim=2)[None] for t in sides)
            self._sums = outs.mT @ ins if self._sums is None else self._sums.baddbmm_(outs.mT, ins)

    def result(self, ranks: Ranks = ALONE) -> Tensor | None:
        """The scores over the batches of all these ranks, or None if there was no gradient."""
        if not ranks.sums(self._sums is not None)[0]:
            return None
        outs, ins = self._signs
        count = len(outs) if self._kind == "sketch" else 1
        sums = torch.zeros(count, outs.shape[1], ins.shape[1]) if self._sums is None else self._sums
        return ranks.sum(sums.clone()).square().mean(0).nan_to_num(0, 0)


class Regrower:
    """Trains at a fixed sparsity while the pattern changes, by RigL or SET.

    Every `every` steps, each sparse linear layer and convolution drops its smallest blocks, and
    grows as many in places that were absent. New blocks start at zero. Call `step(optimizer)` after
    each `optimizer.step()`. No dense gradient is ever formed. Experts keep their pattern.

    Args:
        model: A module that already has sparse layers, for example from `bw.sparsify`.
        steps: The step at which the pattern stops changing.
        every: The number of steps between changes.
        fraction: The share of each layer's blocks that moves at first, in [0, 1). It falls to
            zero at `steps`, along a cosine.
        method: `"rigl"` grows blocks where the gradient is largest, and `"set"` grows them at
            random.
        growth: How RigL estimates the gradient of an absent block. `"sketch"` sums the block's
            inputs and outputs with random signs, up to 8 times, which gives an unbiased estimate
            of its squared gradient. `"l2"` and `"max"` take their norms, as openai/blocksparse
            does, which gives a bound that ignores gradients cancelling over the batch.
        seed: The seed of the random places and signs.
        include, exclude: Name patterns that choose the layers, as in `bw.sparsify`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range, a pattern matches no layer, or there is no sparse
            layer.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        steps: int,
        every: int = 100,
        fraction: float = 0.3,
        method: str = "rigl",
        growth: str = "sketch",
        seed: int = 0,
        include: Patterns = None,
        exclude: Patterns = None,
    ) -> None:
        self._steps, self._every = as_int(steps, "steps", 1), as_int(every, "every", 1)
        self._fraction = as_number(fraction, "fraction", below=1)
        self._seed = as_int(seed, "seed", 0)
        if method not in ("rigl", "set"):
            raise ValueError(f"method must be 'rigl' or 'set', got {method!r}")
        if growth not in _GROWTHS:
            raise ValueError(f"growth must be one of {_GROWTHS}, got {growth!r}")
        self._method, self._growth = method, growth
        self._layers = list(prepare_sparse_layers(model, None, include, exclude).values())
        self._watching: dict[SparseLayer, tuple[GrowthScores, Any]] = {}
        self._set_step(0)

    def step(self, *optimizers: Optimizer, at: int | None = None) -> None:
        """Count a step, and move blocks if that is due. Call it after `optimizer.step()`.

        Args:
            *optimizers: The optimisers that hold state for the sparse layers, including any
                `bw.optim.MovingAverage`. Their state follows the blocks.
            at: The number of steps done, this one included, if your loop counts them. By default,
                each call is one step.

        Raises:
            TypeError: One of `optimizers` is not a `torch.optim.Optimizer`.
            ValueError: None of `optimizers` trains the sparse layers.
        """
        check_optimizers(self._layers, optimizers)
        now = self._done + 1 if at is None else as_int(at, "at", 0)
        if self._is_due(now):
            share = self._fraction * (1 + math.cos(math.pi * now / self._steps)) / 2
            for number, layer in enumerate(self._layers):
                rng = np.random.default_rng([self._seed, now, number])
                layout = self._move_blocks(layer, share, rng)
                # Different machines may round differently, so one rank decides.
                layout = replicas.ranks_of(layer).on_first(lambda chosen=layout: chosen)  # type: ignore[misc]
                set_layout(layer, layout, optimizers=optimizers)
        self._set_step(now)

    def finish(self, *optimizers: Optimizer) -> None:
        """Stop changing the pattern, and remove any hooks. Call it if training ends before `steps`.

        Args:
            *optimizers: Not used. They are accepted as in `GradualPruner.finish`.
        """
        self._set_step(self._steps)

    def state_dict(self) -> dict[str, Any]:
        """Get what is needed to resume. The patterns themselves are in the model's state.

        Returns:
            A dict with the number of steps done.
        """
        return {"done": self._done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a checkpoint.

        Args:
            state: A result of `state_dict`.
        """
        self._set_step(state["done"])

    def _is_due(self, step: int) -> bool:
        return 0 < step < self._steps and step % self._every == 0

    def _set_step(self, done: int) -> None:
        """Gradients are watched only during a step that ends in a move."""
        self._done = done
        for _, hook in self._watching.values():
            hook.remove()
        self._watching = {}
        if self._method == "rigl" and self._is_due(done + 1):
            rng = np.random.default_rng([self._seed, done])
            for layer in self._layers:
                scores = GrowthScores(layer.layout, self._growth, rng, layer._taps)
                hook = layer.register_forward_hook(partial(_watch, scores), with_kwargs=True)
                self._watching[layer] = scores, hook

    def _move_blocks(self, layer: SparseLayer, share: float, rng: np.random.Generator) -> Layout:
        old = layer.layout
        grid_blocks = old.grid[0] * old.grid[1]
        present = flat_block_indices(old)
        count = min(round(share * old.nnz), grid_blocks - old.nnz)
        if self._method == "set":
            ranks = rng.choice(grid_blocks - old.nnz, count, replace=False)
            grown = ranks + np.searchsorted(present - np.arange(old.nnz), ranks, side="right")
        else:
            watched = self._watching.get(layer)
            growth_scores = watched[0].result(replicas.ranks_of(layer)) if watched else None
            if growth_scores is None:
                return old
            scores = growth_scores.flatten().cpu().index_fill_(0, torch.from_numpy(present), -1)
            grown = scores.topk(count).indices.numpy()
        energies = block_sums(layer, layer.values, layer.values)
        kept = present[energies.argsort(stable=True)[count:].numpy(force=True)]
        rows, cols = np.divmod(np.concatenate([kept, grown]), old.grid[1])
        return Layout.from_indices(rows, cols, old.shape, old.block)


def _watch(scores: GrowthScores, layer: Any, args: Any, kwargs: Any, y: Tensor) -> None:
    x = (args[0] if args else kwargs["x"]).detach()

    def on_gradient(dy: Tensor) -> None:
        if isinstance(layer, Convolution):
            patches = PatchSampler(layer)
            scores.add(patches.inputs(x, dy), patches.outputs(dy))
            return
        if layer.activation is not None:
            z = layer._multiply(x, layer.bias, None, None).detach()
            dy = activations.gradient(layer.activation, dy, z.to(dy.dtype))
        scores.add(x, dy)

    if y.requires_grad:
        y.register_hook(on_gradient)
