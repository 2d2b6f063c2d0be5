"""Changing which blocks a layer has."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from blockwright.interop import shards
from blockwright.layout import Layout
from blockwright.nn import blocks
from blockwright.nn.hooks import replicas, tracking
from blockwright.nn.layer import SparseLayer, require_layout, require_sparse

MATRIX_STATE = "matrix_rows", "matrix_columns"
"""Optimiser state that belongs to the whole matrix, whatever its blocks."""

Remap = Callable[[Tensor], Tensor]
"""Moves a tensor shaped like `values` from the old layout to the new, with zeros for the rest."""


def set_layout(
    module: SparseLayer, layout: Layout, *, optimizers: Iterable[Optimizer] = ()
) -> None:
    """Give a sparse layer another pattern, in place, even in the middle of training.

    Weights that remain keep their values, their gradients and their state in `optimizers`. For new
    weights all three are zero. `module.values` stays the same object, and layers that share it
    change too. After an error, nothing has changed.

    An optimiser that holds state for the layer, and is left out, raises `RuntimeError` at its next
    step. `torch.compile` compiles once more when a block count first changes, and then serves any
    pattern of two or more blocks of the same shape.

    Args:
        module: A `bw.nn.Linear` or a sparse convolution.
        layout: The new pattern, for the same matrix shape. A linear layer's block shape may change,
            and a convolution's may not.
        optimizers: The optimisers whose state must follow. Those that do not train this layer are
            ignored.

    Raises:
        TypeError: `module` is not a sparse layer, `layout` is not a `bw.Layout`, or `optimizers` is
            not a list of optimisers.
        ValueError: `layout` does not fit the layer, or an optimiser's state cannot follow. That is
            so for L-BFGS, for `torch.optim.Adafactor` when the block shape changes, and for state
            that is already stale.
        RuntimeError: The layer was sharded by `fully_shard` alone, and not through
            `bw.distributed.ShardedDataParallel`.
    """
    require_sparse(module, "module")
    require_layout(layout, module._shape)
    if layout != module.layout:
        replicas.before_new_layout(module)
    old, values = module.layout, module.values
    states = _states_of(module, optimizers)
    if layout == old:
        return

    if module._taps > 1 and layout.block != old.block:
        raise ValueError(f"a convolution keeps its block shape, {old.block}; got {layout.block}")
    move = (_remap_blocks if old.block == layout.block else _remap_weights)(old, layout)

    def remap(tensor: Tensor) -> Tensor:
        return shards.shard_like(move(shards.gather_whole(tensor)), tensor)

    with torch.inference_mode(values.is_inference()), torch.no_grad():
        new_values = remap(values.detach())
        grad = None if values.grad is None else remap(values.grad)
        updates = [_remap_state(state, remap, old, layout) for state in states]

    module._switch_layout(layout, new_values)
    values.grad = grad
    for state, update in zip(states, updates, strict=True):
        state.update(update)
        tracking.stamp(state, layout)


def as_optimizers(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    if not isinstance(optimizers, Iterable):
        raise TypeError(f"optimizers must be a list of optimisers, got {type(optimizers).__name__}")
    optimizers = list(optimizers)
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            name = type(optimizer).__name__
            raise TypeError(f"optimizers must hold torch.optim.Optimizer objects, got {name}")
    return optimizers


def _states_of(layer: SparseLayer, optimizers: Iterable[Optimizer]) -> list[dict[str, Any]]:
    """What each optimiser has learnt about the layer's values."""
    states = []
    for optimizer in as_optimizers(optimizers):
        name = type(optimizer).__name__
        if not any(p is layer.values for group in optimizer.param_groups for p in group["params"]):
            continue
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError(
                f"{name} keeps one history for all parameters, which cannot follow a change of "
                "layout; leave it out and make a new one"
            )
        if state := optimizer.state.get(layer.values):
            if tracking.is_stale(state, layer.layout):
                raise ValueError(
                    f"{name} holds state for another layout than the layer's present one, "
                    "so it cannot be carried over; make a new optimiser"
                )
            states.append(state)
    return states


def _remap_state(
    state: dict[str, Any], remap: Remap, old: Layout, new: Layout
) -> dict[str, Tensor]:
    updates = {}
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor) or tensor.shape in ((), (1,)):
            continue  # such as the step count
        if name in MATRIX_STATE:
            continue
        # Adafactor, for one, keeps a number for each row and each column of a block.
        per_block = tensor.ndim in (2, 3) and len(tensor) == old.nnz and old.block == new.block
        if not per_block and tensor.shape != (old.nnz, *old.block):
            raise ValueError(
                f"optimiser state {name!r} has shape {tuple(tensor.shape)} and cannot follow "
                f"values from shape {(old.nnz, *old.block)} to {(new.nnz, *new.block)}; "
                "make a new optimiser"
            )
        updates[name] = remap(tensor)
    return updates


def _remap_blocks(old: Layout, new: Layout) -> Remap:
    _, sources, targets = np.intersect1d(
        flat_block_indices(old), flat_block_indices(new), assume_unique=True, return_indices=True
    )

    def remap(tensor: Tensor) -> Tensor:
        shape = new.nnz, *tensor.shape[1:]
        moved = blocks.new_blocks(tensor, shape) if len(shape) == 3 else tensor.new_zeros(shape)
        moved[torch.from_numpy(targets)] = tensor[torch.from_numpy(sources)]
        return moved

    return remap


def _remap_weights(old: Layout, new: Layout) -> Remap:
    """For another block shape: find each new weight among the old blocks."""
    rows = blocks.positions(torch.from_numpy(new.block_rows), new.block[0])[:, :, None]
    cols = blocks.positions(torch.from_numpy(new.block_cols.copy()), new.block[1])[:, None, :]
    wanted = rows // old.block[0] * old.grid[1] + cols // old.block[1]
    present = torch.from_numpy(np.append(flat_block_indices(old), -1))  # -1 matches no search
    old_blocks = torch.searchsorted(present[:-1], wanted)
    kept = (present[old_blocks] == wanted) & (rows < new.shape[0]) & (cols < new.shape[1])
    indices = old_blocks, rows % old.block[0], cols % old.block[1]
    sources = tuple(index.expand_as(kept)[kept] for index in indices)

    def remap(tensor: Tensor) -> Tensor:
        moved = blocks.new_blocks(tensor, (new.nnz, *new.block))
        moved[kept] = tensor[sources]
        return moved

    return remap


def flat_block_indices(layout: Layout) -> NDArray[np.int64]:
    """Each block's index in the grid, counted row by row, and so in rising order."""
    return layout.block_rows.astype(np.int64) * layout.grid[1] + layout.block_cols
