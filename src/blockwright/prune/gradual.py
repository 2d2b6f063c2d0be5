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
from blockwright.nn.conv import Convolution
from blockwright.nn.hooks import replicas
from blockwright.nn.layer import SparseLayer, require_sparse
from blockwright.nn.stacked import StackedLinear
from blockwright.prune.allocation import MIN_SHARE_OF_MEAN_DENSITY
from blockwright.prune.report import set_note
from blockwright.prune.selection import Patterns
from blockwright.prune.training import (
    block_size,
    block_sums,
    check_optimizers,
    keep_blocks,
    prepare_sparse_layers,
    scale_blocks,
    with_gate,
)

_SCORES = ("gradient", "movement", "magnitude")
_SCORE_DECAY = 0.98  # of the gradient score's moving average
_PRUNINGS = 40  # over the schedule, by default


def group_lasso_(layer: SparseLayer, rate: float) -> SparseLayer:
    """Take one proximal step of the group lasso on a sparse layer's blocks, in place.

    Each block is scaled so that its L2 norm falls by `rate`, but not below zero. Small blocks thus
    reach zero first. The layout does not change.

    Args:
        layer: A `bw.nn.Linear` or a sparse convolution.
        rate: What to subtract from each block's norm. It must not be negative.

    Returns:
        `layer` itself.

    Raises:
        TypeError: `layer` is not a sparse layer, or `rate` is not a number.
        ValueError: `rate` is negative or not finite.
    """
    require_sparse(layer, "layer")
    norms = (block_sums(layer, layer.values, layer.values) + 1e-12).sqrt()
    scale_blocks(layer, (1 - as_number(rate, "rate") / norms).clamp_min(0))
    return layer


class _LayerScores:
    """One layer's scores and gate. Pruned blocks are zeros too, so the model needs no gate."""

    def __init__(self, layer: SparseLayer) -> None:
        self.layer = layer
        self._hook: RemovableHandle | None = None
        self.reset()

    def reset(self) -> None:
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

    def _add_gate(self, layer: SparseLayer, args: Any, kwargs: Any) -> Any:
        # A checkpoint may have been loaded since, with a pattern that the gate is not for.
        if torch.compiler.is_compiling() or layer.layout == self.layout:
            return with_gate(layer, args, kwargs, self._gate.to(layer.values.device))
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
        self.reset()
        self.scores = scores


_Watched = _LayerScores  # the name in pickles of the first release


class GradualPruner:
    """Prunes a model a little at a time, inside your training loop.

    The sparsity rises from its present value to `sparsity` along a cubic curve, fast at first.
    Call `step(optimizer)` after each `optimizer.step()`, before the gradients are cleared. A pruned
    block is set to zero and gated off, and never comes back. It leaves memory later, and the
    optimiser's state follows.

    A model that has `bw.nn.Linear` layers is pruned in its sparse layers alone. Any other has its
    linear layers replaced by sparse ones with every block present, so make the optimiser
    afterwards. If it has no sparse layer at all, its convolutions and experts are replaced too.

    Args:
        model: The module to prune, in place.
        sparsity: The final share of the chosen layers' weights to remove, in [0, 1).
        steps: The length of the curve, in optimiser steps. Train on after it, so that the model
            recovers.
        start: The number of steps before the curve begins.
        every: The number of steps between prunings. The default is `steps // 40`, or at least 1.
        score: What ranks the blocks; the lowest go first. With d as the dot product of a block's
            weights and their gradient, `"gradient"` is a moving average of d squared, and
            `"movement"` is the sum of -d over the steps. `"magnitude"` is the weights' sum of
            squares.
        uniform: Give every layer the same sparsity. Otherwise layers compete for blocks, and each
            keeps at least a tenth of the mean density.
        compact_at: When this share of a layer's stored blocks is gated off, they leave memory, and
            steps get faster. At the end of the curve all of them do.
        group_lasso: Until the curve ends, each step calls `group_lasso_` with this times the
            learning rate.
        block: The block shape, for a model that has no sparse layer yet.
        include, exclude: Name patterns that choose the layers, as in `bw.sparsify`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range, a pattern matches no layer, or there is no layer
            to prune.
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
        layers = prepare_sparse_layers(model, block, include, exclude, takes_experts=True)
        self._layers = {name: _LayerScores(layer) for name, layer in layers.items()}
        self._initial = {name: 1 - layer.layout.density for name, layer in layers.items()}
        self._done = 0

    @property
    def sparsity(self) -> float:
        """The share of the chosen layers' weights that is pruned, gated blocks included."""
        self._follow_layouts()
        layers = list(self._layers.values())
        return 1 - sum(int(t.alive.sum()) * _block_size(t) for t in layers) / _count_weights(
            *layers
        )

    def step(self, *optimizers: Optimizer, at: int | None = None) -> None:
        """Update the scores, and prune if that is due. Call it after `optimizer.step()`.

        Args:
            *optimizers: The optimisers that hold state for the sparse layers, including any
                `bw.optim.MovingAverage`. Their state follows the blocks.
            at: The number of steps done, this one included, if your loop counts them. By default,
                each call is one step.

        Raises:
            TypeError: One of `optimizers` is not a `torch.optim.Optimizer`.
            ValueError: None of `optimizers` trains the sparse layers, or the score needs gradients
                and they have been cleared.
        """
        check_optimizers((tracked.layer for tracked in self._layers.values()), optimizers)
        self._follow_layouts()
        before, now = self._done, self._done + 1 if at is None else as_int(at, "at", 0)
        end = self._start + self._steps
        if before < end:
            self._update_scores()
            if self._group_lasso:
                self._apply_group_lasso(optimizers)
            intervals = [max(done - self._start, 0) // self._every for done in (before, now)]
            if now >= end or intervals[1] > intervals[0]:
                self._prune(min((now - self._start) / self._steps, 1))
        for tracked in self._layers.values():
            if replicas.can_resize(tracked.layer):
                tracked.compact(optimizers, 0 if now >= end else self._compact_at)
            tracked.hold_dead_at_zero()
        self._done = now

    def finish(self, *optimizers: Optimizer) -> None:
        """Remove the gated blocks from memory. Call it if training ends before the curve does.

        Args:
            *optimizers: The optimisers whose state must follow the blocks.
        """
        self._follow_layouts()
        for tracked in self._layers.values():
            tracked.compact(optimizers, 0)

    def state_dict(self) -> dict[str, Any]:
        """Get what is needed to resume. Save it with the model's state and the optimiser's.

        Returns:
            The number of steps done, and each layer's initial sparsity, scores and gates.
        """
        self._follow_layouts()
        layers = {name: [t.scores.clone(), t.alive.clone()] for name, t in self._layers.items()}
        return {"done": self._done, "initial": dict(self._initial), "layers": layers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a checkpoint. Load the model's state first, since that sets the layouts.

        Args:
            state: A result of `state_dict`.

        Raises:
            ValueError: The state is for other layers, or for other numbers of blocks.
        """
        self._follow_layouts()
        stored = {name: len(scores) for name, (scores, _) in state["layers"].items()}
        # A state from the first release has no convolutions, which then stay as they are.
        kept = {
            name: tracked
            for name, tracked in self._layers.items()
            if name in stored or not isinstance(tracked.layer, Convolution)
        }
        if stored != {name: t.layout.nnz for name, t in kept.items()}:
            raise ValueError("this state is for other layers or patterns; load the model's first")
        self._layers = kept
        self._done, self._initial = state["done"], dict(state["initial"])
        for name, (scores, alive) in state["layers"].items():
            tracked = self._layers[name]
            tracked.scores = scores.to(tracked.scores, copy=True)
            tracked.set_alive(alive.to(tracked.alive, copy=True))

    def _follow_layouts(self) -> None:
        for tracked in self._layers.values():
            if tracked.layer.layout != tracked.layout:
                tracked.reset()
            elif tracked.scores.device != (device := tracked.layer.values.device):
                tracked.scores = tracked.scores.to(device)
                tracked.set_alive(tracked.alive.to(device))

    def _update_scores(self) -> None:
        if self._score == "magnitude":
            return
        trained = [t for t in self._layers.values() if t.layer.values.grad is not None]
        if not trained:
            raise ValueError(
                f"the {self._score} score needs gradients; call step before optimizer.zero_grad()"
            )
        for tracked in trained:
            values: Any = tracked.layer.values
            # To first order, removing a block lowers the loss by this.
            change = block_sums(tracked.layer, values, values.grad).float().nan_to_num(0, 0, 0)
            if self._score == "movement":
                tracked.scores -= change
            else:
                tracked.scores.lerp_(change.square(), 1 - _SCORE_DECAY)

    def _apply_group_lasso(self, optimizers: Sequence[Optimizer]) -> None:
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        rates = {id(p): float(group["lr"]) for group in groups for p in group["params"]}
        for tracked in self._layers.values():
            group_lasso_(tracked.layer, self._group_lasso * rates.get(id(tracked.layer.values), 0))

    def _prune(self, progress: float) -> None:
        groups = [[name] for name in self._layers] if self._uniform else [list(self._layers)]
        for names in groups:
            layers = [self._layers[name] for name in names]
            total = _count_weights(*layers)
            initial = sum(self._initial[n] * _count_weights(self._layers[n]) for n in names) / total
            density = 1 - (self._final + (initial - self._final) * (1 - progress) ** 3)
            ranks = torch.cat([self._rank_blocks(tracked, density) for tracked in layers])
            sizes = torch.cat([torch.full((t.layout.nnz,), _block_size(t)) for t in layers])
            order = ranks.argsort(descending=True, stable=True)
            kept = torch.empty(len(ranks), dtype=torch.bool)
            kept[order] = sizes[order].cumsum(0) - sizes[order] / 2 <= density * total
            # Different machines may round differently, so one rank decides.
            kept = replicas.ranks_of(layers[0].layer).on_first((kept | (ranks == torch.inf)).clone)
            by_layer = kept.split([t.layout.nnz for t in layers])
            for tracked, is_kept in zip(layers, by_layer, strict=True):
                tracked.set_alive(tracked.alive & is_kept.to(tracked.alive.device))
                set_note(tracked.layer, f"pruned gradually, by {self._score}")

    def _rank_blocks(self, tracked: _LayerScores, density: float) -> Tensor:
        """Higher is kept. The best few of a layer are infinite, so that no layer empties."""
        layer = tracked.layer
        energies = block_sums(layer, layer.values, layer.values).float()
        scores, ranks = tracked.scores, torch.empty_like(energies)
        # Each of a stack's experts counts as a layer.
        count = layer.experts if isinstance(layer, StackedLinear) else 1
        edges = tracked.layout.row_starts[:: max(tracked.layout.grid[0] // count, 1)].tolist()
        protected = max(round(MIN_SHARE_OF_MEAN_DENSITY * density * tracked.grid_blocks / count), 1)
        for part in map(slice, edges, edges[1:]):
            # A layer that no gradient has reached has nothing else to go by.
            own = (scores[part] if scores[part].any() else energies[part]) / layer._taps
            own[~tracked.alive[part] | (energies[part] == 0)] = -torch.inf
            own[own.topk(min(protected, int(tracked.alive[part].sum()))).indices] = torch.inf
            ranks[part] = own
        return ranks.cpu()


def _block_size(tracked: _LayerScores) -> int:
    return block_size(tracked.layer)


def _count_weights(*layers: _LayerScores) -> int:
    return sum(tracked.grid_blocks * _block_size(tracked) for tracked in layers)
