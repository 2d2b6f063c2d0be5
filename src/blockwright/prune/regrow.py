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
from blockwright.nn import Linear
from blockwright.nn.hooks import replicas
from blockwright.nn.relayout import set_layout
from blockwright.ops import activations
from blockwright.prune.selection import Patterns
from blockwright.prune.trainable import block_sums, check_optimizers, sparse_layers

_GROWTHS = ("sketch", "max", "l2")
_SKETCHES = 8


def _by_block(rows: Tensor, side: int) -> Tensor:
    """[rows, features] as [rows, blocks, side], in fp32."""
    rows = rows.detach().reshape(-1, rows.shape[-1]).float()
    return torch.unflatten(F.pad(rows, (0, -rows.shape[1] % side)), 1, (-1, side))


class GrowthScores:
    """For every block of a layer's grid, how large its gradient is. No dense gradient is formed.

    "sketch" reduces each block's inputs and outputs to a sum with random signs. The square of those
    sums' product is an unbiased estimate of the block's squared gradient. "max" and "l2" reduce
    them to a norm, as openai/blocksparse does, which gives an upper bound that ignores cancelling.
    """

    def __init__(self, layout: Layout, kind: str, rng: np.random.Generator) -> None:
        self._block, self._kind = layout.block, kind
        count = min(_SKETCHES, max(layout.block[0] * layout.block[1] // 4, 1))
        self._signs = [
            torch.from_numpy(rng.choice([-1, 1], (count, blocks, side))).float()
            for blocks, side in zip(layout.grid, layout.block, strict=True)
        ]
        self._sums: Tensor | None = None

    def add(self, x: Tensor, dy: Tensor) -> None:
        sides = [_by_block(t, side) for t, side in zip((dy, x), self._block, strict=True)]
        with torch.autocast(x.device.type, enabled=False):
            if self._kind == "sketch":
                pairs = zip(sides, self._signs, strict=True)
                outs, ins = (torch.einsum("nbi,sbi->snb", t, s.to(t)) for t, s in pairs)
            else:
                order = math.inf if self._kind == "max" else 2
                outs, ins = (torch.linalg.vector_norm(t, order, dim=2)[None] for t in sides)
            self._sums = outs.mT @ ins if self._sums is None else self._sums.baddbmm_(outs.mT, ins)

    def result(self, ranks: Ranks = ALONE) -> Tensor | None:
        """Of all these ranks' batches together."""
        if not ranks.sums(self._sums is not None)[0]:
            return None
        outs, ins = self._signs
        count = len(outs) if self._kind == "sketch" else 1
        sums = torch.zeros(count, outs.shape[1], ins.shape[1]) if self._sums is None else self._sums
        return ranks.sum(sums.clone()).square().mean(0).nan_to_num(0, 0)


class Regrower:
    """Every `every` steps, moves each sparse layer's smallest blocks to places that are absent.

    `method` is "rigl", which grows where the gradient is largest, or "set", which grows at random.
    The share moved falls from `fraction` to zero at step `steps`, along a cosine. New blocks start
    at zero. Call `step(optimizer)` after each `optimizer.step()`.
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
        self._fraction, self._seed = (
            as_number(fraction, "fraction", below=1),
            as_int(seed, "seed", 0),
        )
        if method not in ("rigl", "set"):
            raise ValueError(f"method must be 'rigl' or 'set', got {method!r}")
        if growth not in _GROWTHS:
            raise ValueError(f"growth must be one of {_GROWTHS}, got {growth!r}")
        self._method, self._growth = method, growth
        self._layers = list(sparse_layers(model, None, include, exclude).values())
        self._watching: dict[Linear, tuple[GrowthScores, Any]] = {}
        self._move_to(0)

    def step(self, *optimizers: Optimizer, at: int | None = None) -> None:
        """`at` is the number of steps done, this one included, for a loop that counts its own."""
        check_optimizers(self._layers, optimizers)
        now = self._done + 1 if at is None else as_int(at, "at", 0)
        if self._is_due(now):
            share = self._fraction * (1 + math.cos(math.pi * now / self._steps)) / 2
            for number, layer in enumerate(self._layers):
                layout = self._moved(layer, share, np.random.default_rng([self._seed, now, number]))
                # Unlike machines may round differently, so one rank decides.
                layout = replicas.ranks_of(layer).first(lambda own=layout: own)  # type: ignore[misc]
                set_layout(layer, layout, optimizers=optimizers)
        self._move_to(now)

    def finish(self, *optimizers: Optimizer) -> None:
        """Stop for good, as when training ends before the schedule does."""
        self._move_to(self._steps)

    def state_dict(self) -> dict[str, Any]:
        return {"done": self._done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._move_to(state["done"])

    def _is_due(self, step: int) -> bool:
        return 0 < step < self._steps and step % self._every == 0

    def _move_to(self, done: int) -> None:
        """Gradients are watched only during a step that ends in a move."""
        self._done = done
        for _, hook in self._watching.values():
            hook.remove()
        self._watching = {}
        if self._method == "rigl" and self._is_due(done + 1):
            rng = np.random.default_rng([self._seed, done])
            for layer in self._layers:
                scores = GrowthScores(layer.layout, self._growth, rng)
                hook = layer.register_forward_hook(partial(_watch, scores), with_kwargs=True)
                self._watching[layer] = scores, hook

    def _moved(self, layer: Linear, share: float, rng: np.random.Generator) -> Layout:
        old = layer.layout
        cells = old.grid[0] * old.grid[1]
        present = old.block_rows.astype(np.int64) * old.grid[1] + old.block_cols
        count = min(round(share * old.nnz), cells - old.nnz)
        if self._method == "set":
            ranks = rng.choice(cells - old.nnz, count, replace=False)
            grown = ranks + np.searchsorted(present - np.arange(old.nnz), ranks, side="right")
        else:
            watched = self._watching.get(layer)
            found = watched[0].result(replicas.ranks_of(layer)) if watched else None
            if found is None:
                return old
            scores = found.flatten().cpu().index_fill_(0, torch.from_numpy(present), -1)
            grown = scores.topk(count).indices.numpy()
        energies = block_sums(layer, layer.values, layer.values)
        kept = present[energies.argsort(stable=True)[count:].numpy(force=True)]
        rows, cols = np.divmod(np.concatenate([kept, grown]), old.grid[1])
        return Layout.from_indices(rows, cols, old.shape, old.block)


def _watch(scores: GrowthScores, layer: Linear, args: Any, kwargs: Any, y: Tensor) -> None:
    x = (args[0] if args else kwargs["x"]).detach()

    def on_gradient(dy: Tensor) -> None:
        if layer.activation is not None:
            z = layer._product(x, layer.bias, None, None).detach()
            dy = activations.gradient(layer.activation, dy, z.to(dy.dtype))
        scores.add(x, dy)

    if y.requires_grad:
        y.register_hook(on_gradient)
