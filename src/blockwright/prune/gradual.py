"""Pruning a little at a time, inside the user's own training loop."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from blockwright.core.arguments import as_int, as_number
from blockwright.interop import shards
from blockwright.layout.geometry import BlockLike
from blockwright.nn import Linear
from blockwright.nn.hooks import replicas
from blockwright.nn.linear import require_linear
from blockwright.prune.allocation import LEAST_SHARE_OF_MEAN_DENSITY
from blockwright.prune.report import leave_note
from blockwright.prune.selection import Patterns
from blockwright.prune.trainable import (
    block_sums,
    check_optimizers,
    keep_blocks,
    scale_blocks,
    sparse_layers,
    with_gate,
)

_SCORES = ("gradient", "movement", "magnitude")
_MEMORY = 0.98  # of the gradient score, each step
_PRUNINGS = 40  # over the schedule, by default


def group_lasso_(layer: Linear, rate: float) -> Linear:
    """Shorten each block by `rate`, down to zero at the least. Small blocks so shrink fastest."""
    require_linear(layer, "layer")
    norms = (block_sums(layer, layer.values, layer.values) + 1e-12).sqrt()
    scale_blocks(layer, (1 - as_number(rate, "rate") / norms).clamp_min(0))
    return layer


class _Watched:
    """One layer. A dead block is held at zero, so the model is right even without its gate."""

    def __init__(self, layer: Linear) -> None:
        self.layer = layer
        self._hook: RemovableHandle | None = None
        self.forget()

    def forget(self) -> None:
        values, self.layout = self.layer.values, self.layer.layout
        self.scores = torch.zeros(len(values), device=values.device)
        self.set_alive(torch.ones_like(self.scores, dtype=torch.bool))

    @property
    def grid_blocks(self) -> int:
        return self.layout.grid[0] * self.layout.grid[1]

    def set_alive(self, alive: Tensor) -> None:
        self.alive, self._dead = alive, (~alive).nonzero()[:, 0]
        self._gate = alive.float()
        if len(self._dead) and self._hook is None:
            self._hook = self.layer.register_forward_pre_hook(self._add_gate, with_kwargs=True)
        elif not len(self._dead) and self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _add_gate(self, layer: Linear, args: Any, kwargs: Any) -> Any:
        # A checkpoint may have been loaded since, with a pattern that the gate is not for.
        if torch.compiler.is_compiling() or layer.layout == self.layout:
            return with_gate(args, kwargs, self._gate.to(layer.values.device))
        return None

    def hold_dead_at_zero(self) -> None:
        values = self.layer.values
        if len(self._dead):
            is_whole = not shards.is_sharded(values)
            dead = self._dead if is_whole else ~shards.local_rows(self.alive, values)
            shards.local(values).detach()[dead] = 0

    def compact(self, optimizers: Sequence[Optimizer], dead_share: float) -> None:
        if not len(self._dead) or len(self._dead) < dead_share * len(self.alive):
            return
        scores = self.scores[self.alive]
        keep_blocks(self.layer, self.alive, optimizers)
        self.forget()
        self.scores = scores


class GradualPruner:
    """Takes a model to `sparsity` along a cubic curve, between steps `start` and `start + steps`.

    Call `step(optimizer)` after each `optimizer.step()`, before the gradients are cleared. A model
    with no sparse layer gets ones with every `block` present, so make the optimiser afterwards.

    `score` is "gradient", "movement" or "magnitude". Layers compete for blocks unless `uniform`.
    A pruned block is gated off, and leaves memory once the share `compact_at` of its layer's
    blocks has. `group_lasso` times the learning rate is taken off each block's length, each step.
    """

    def __init__(
        self,
        model: nn.Module,
        sparsity: float,
        *,
        steps: int,
        start: int = 0,
        every: int | None = None,
        score: str = "gradient",
        uniform: bool = False,
        compact_at: float = 0.05,
        group_lasso: float = 0.0,
        block: BlockLike = (16, 1),
        include: Patterns = None,
        exclude: Patterns = None,
    ) -> None:
        self._final = as_number(sparsity, "sparsity", below=1)
        self._steps, self._start = as_int(steps, "steps", 1), as_int(start, "start", 0)
        self._every = max(steps // _PRUNINGS, 1) if every is None else as_int(every, "every", 1)
        if score not in _SCORES:
            raise ValueError(f"score must be one of {_SCORES}, got {score!r}")
        self._score, self._uniform = score, uniform
        self._compact_at = as_number(compact_at, "compact_at")
        self._group_lasso = as_number(group_lasso, "group_lasso")
        layers = sparse_layers(model, block, include, exclude)
        self._layers = {name: _Watched(layer) for name, layer in layers.items()}
        self._initial = {name: 1 - layer.layout.density for name, layer in layers.items()}
        self._done = 0

    @property
    def sparsity(self) -> float:
        """The share of its layers' weights that is pruned now, gated blocks included."""
        self._follow_layouts()
        layers = list(self._layers.values())
        return 1 - sum(int(w.alive.sum()) * _size(w) for w in layers) / _weights(layers)

    def step(self, *optimizers: Optimizer, at: int | None = None) -> None:
        """`at` is the number of steps done, this one included, for a loop that counts its own."""
        check_optimizers((watched.layer for watched in self._layers.values()), optimizers)
        self._follow_layouts()
        before, now = self._done, self._done + 1 if at is None else as_int(at, "at", 0)
        end = self._start + self._steps
        if before < end:
            self._update_scores()
            if self._group_lasso:
                self._decay(optimizers)
            turns = [max(done - self._start, 0) // self._every for done in (before, now)]
            if now >= end or turns[1] > turns[0]:
                self._prune(min((now - self._start) / self._steps, 1))
        for watched in self._layers.values():
            if replicas.can_resize(watched.layer):
                watched.compact(optimizers, 0 if now >= end else self._compact_at)
            watched.hold_dead_at_zero()
        self._done = now

    def finish(self, *optimizers: Optimizer) -> None:
        """Drop the gated blocks now, as when training ends before the schedule does."""
        self._follow_layouts()
        for watched in self._layers.values():
            watched.compact(optimizers, 0)

    def state_dict(self) -> dict[str, Any]:
        self._follow_layouts()
        layers = {name: [w.scores.clone(), w.alive.clone()] for name, w in self._layers.items()}
        return {"done": self._done, "initial": dict(self._initial), "layers": layers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the model's own state first."""
        self._follow_layouts()
        stored = {name: len(scores) for name, (scores, _) in state["layers"].items()}
        if stored != {name: w.layout.nnz for name, w in self._layers.items()}:
            raise ValueError("this state is for other layers or patterns; load the model's first")
        self._done, self._initial = state["done"], dict(state["initial"])
        for name, (scores, alive) in state["layers"].items():
            watched = self._layers[name]
            watched.scores = scores.to(watched.scores, copy=True)
            watched.set_alive(alive.to(watched.alive, copy=True))

    def _follow_layouts(self) -> None:
        for watched in self._layers.values():
            if watched.layer.layout != watched.layout:
                watched.forget()
            elif watched.scores.device != (device := watched.layer.values.device):
                watched.scores = watched.scores.to(device)
                watched.set_alive(watched.alive.to(device))

    def _update_scores(self) -> None:
        if self._score == "magnitude":
            return
        trained = [w for w in self._layers.values() if w.layer.values.grad is not None]
        if not trained:
            raise ValueError(
                f"the {self._score} score needs gradients; call step before optimizer.zero_grad()"
            )
        for watched in trained:
            values: Any = watched.layer.values
            # To first order, removing a block lowers the loss by this.
            change = block_sums(watched.layer, values, values.grad).float().nan_to_num(0, 0, 0)
            if self._score == "movement":
                watched.scores -= change
            else:
                watched.scores.lerp_(change.square(), 1 - _MEMORY)

    def _decay(self, optimizers: Sequence[Optimizer]) -> None:
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        rates = {id(p): float(group["lr"]) for group in groups for p in group["params"]}
        for watched in self._layers.values():
            group_lasso_(watched.layer, self._group_lasso * rates.get(id(watched.layer.values), 0))

    def _prune(self, progress: float) -> None:
        contests = [[name] for name in self._layers] if self._uniform else [list(self._layers)]
        for names in contests:
            layers = [self._layers[name] for name in names]
            total = _weights(layers)
            initial = sum(self._initial[n] * _weights([self._layers[n]]) for n in names) / total
            density = 1 - (self._final + (initial - self._final) * (1 - progress) ** 3)
            ranks = torch.cat([self._ranking(watched, density) for watched in layers])
            sizes = torch.cat([torch.full((w.layout.nnz,), _size(w)) for w in layers])
            order = ranks.argsort(descending=True, stable=True)
            kept = torch.empty(len(ranks), dtype=torch.bool)
            kept[order] = sizes[order].cumsum(0) - sizes[order] / 2 <= density * total
            # Unlike machines may round differently, so one rank decides.
            kept = replicas.ranks_of(layers[0].layer).first((kept | (ranks == torch.inf)).clone)
            for watched, own in zip(
                layers, kept.split([w.layout.nnz for w in layers]), strict=True
            ):
                watched.set_alive(watched.alive & own.to(watched.alive.device))
                leave_note(watched.layer, f"pruned gradually, by {self._score}")

    def _ranking(self, watched: _Watched, density: float) -> Tensor:
        """Higher is kept. The best few of a layer are infinite, so that no layer empties."""
        layer = watched.layer
        energies = block_sums(layer, layer.values, layer.values).float()
        # A layer that no gradient has reached has nothing else to go by.
        ranks = (watched.scores if watched.scores.any() else energies).clone()
        ranks[~watched.alive | (energies == 0)] = -torch.inf
        least = max(round(LEAST_SHARE_OF_MEAN_DENSITY * density * watched.grid_blocks), 1)
        ranks[ranks.topk(min(least, int(watched.alive.sum()))).indices] = torch.inf
        return ranks.cpu()


def _size(watched: _Watched) -> int:
    return watched.layout.block[0] * watched.layout.block[1]


def _weights(layers: Sequence[_Watched]) -> int:
    return sum(watched.grid_blocks * _size(watched) for watched in layers)
