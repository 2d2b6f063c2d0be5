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

Carry = Callable[[Tensor], Tensor]


def set_layout(
    module: SparseLayer, layout: Layout, *, optimizers: Iterable[Optimizer] = ()
) -> None:
    """Give a sparse layer another pattern, in place.

    Weights that remain keep their values, their gradients and their state in `optimizers`. For new
    weights all three are zero. The block shape may change. After an error, nothing has changed.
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
    move = _by_block(old, layout) if old.block == layout.block else _by_weight(old, layout)

    def carry(tensor: Tensor) -> Tensor:
        return shards.shard_like(move(shards.gather_whole(tensor)), tensor)

    with torch.inference_mode(values.is_inference()), torch.no_grad():
        data = carry(values.detach())
        grad = None if values.grad is None else carry(values.grad)
        updates = [_carried_state(state, carry, old, layout) for state in states]

    module._adopt(layout, data)
    values.grad = grad
    for state, update in zip(states, updates, strict=True):
        state.update(update)
        tracking.stamp(state, layout)


def as_optimizers(given: Iterable[Optimizer]) -> list[Optimizer]:
    if not isinstance(given, Iterable):
        raise TypeError(f"optimizers must be a list of optimisers, got {type(given).__name__}")
    optimizers = list(given)
    for own in optimizers:
        if not isinstance(own, Optimizer):
            raise TypeError(
                f"optimizers must hold torch.optim.Optimizer objects, got {type(own).__name__}"
            )
    return optimizers


def _states_of(layer: SparseLayer, optimizers: Iterable[Optimizer]) -> list[dict[str, Any]]:
    """What each optimiser has learnt about the layer's values."""
    states = []
    for optimizer in as_optimizers(optimizers):
        kind = type(optimizer).__name__
        if not any(p is layer.values for group in optimizer.param_groups for p in group["params"]):
            continue
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError(
                f"{kind} keeps one history for all parameters, which cannot follow a change of "
                "layout; leave it out and make a new one"
            )
        if state := optimizer.state.get(layer.values):
            if tracking.is_stale(state, layer.layout):
                raise ValueError(
                    f"{kind} holds state for another layout than the layer's present one, "
                    "so it cannot be carried over; make a new optimiser"
                )
            states.append(state)
    return states


def _carried_state(
    state: dict[str, Any], carry: Carry, old: Layout, new: Layout
) -> dict[str, Tensor]:
    carried = {}
    for name, entry in state.items():
        if not isinstance(entry, Tensor) or entry.shape in ((), (1,)):  # such as the step count
            continue
        if name in MATRIX_STATE:
            continue
        # Adafactor, for one, keeps a number for each row and each column of a block.
        per_block = entry.ndim in (2, 3) and len(entry) == old.nnz and old.block == new.block
        if not per_block and entry.shape != (old.nnz, *old.block):
            raise ValueError(
                f"optimiser state {name!r} has shape {tuple(entry.shape)} and cannot follow values "
                f"from shape {(old.nnz, *old.block)} to {(new.nnz, *new.block)}; "
                "make a new optimiser"
            )
        carried[name] = carry(entry)
    return carried


def _by_block(old: Layout, new: Layout) -> Carry:
    _, sources, targets = np.intersect1d(
        _block_numbers(old), _block_numbers(new), assume_unique=True, return_indices=True
    )

    def carry(tensor: Tensor) -> Tensor:
        shape = new.nnz, *tensor.shape[1:]
        moved = blocks.new_blocks(tensor, shape) if len(shape) == 3 else tensor.new_zeros(shape)
        moved[torch.from_numpy(targets)] = tensor[torch.from_numpy(sources)]
        return moved

    return carry


def _by_weight(old: Layout, new: Layout) -> Carry:
    """For another block shape: find each new weight among the old blocks."""
    rows = blocks.positions(torch.from_numpy(new.block_rows), new.block[0])[:, :, None]
    cols = blocks.positions(torch.from_numpy(new.block_cols.copy()), new.block[1])[:, None, :]
    wanted = rows // old.block[0] * old.grid[1] + cols // old.block[1]
    present = torch.from_numpy(np.append(_block_numbers(old), -1))  # -1 matches no search
    found = torch.searchsorted(present[:-1], wanted)
    kept = (present[found] == wanted) & (rows < new.shape[0]) & (cols < new.shape[1])
    sources = tuple(
        index.expand_as(kept)[kept] for index in (found, rows % old.block[0], cols % old.block[1])
    )

    def carry(tensor: Tensor) -> Tensor:
        moved = blocks.new_blocks(tensor, (new.nnz, *new.block))
        moved[kept] = tensor[sources]
        return moved

    return carry


def _block_numbers(layout: Layout) -> NDArray[np.int64]:
    """Each block's place in the grid, counted row by row, and so in rising order."""
    return layout.block_rows.astype(np.int64) * layout.grid[1] + layout.block_cols
