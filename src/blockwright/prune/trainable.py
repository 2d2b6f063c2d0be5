"""What the methods that change a pattern during training share."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from blockwright.interop import shards
from blockwright.layout import Layout
from blockwright.layout.geometry import BlockLike, as_block
from blockwright.nn import Linear, blocks
from blockwright.nn.relayout import set_layout
from blockwright.prune.layers import find_layers
from blockwright.prune.oneshot import prune_once
from blockwright.prune.second_order import SparsityTarget, Unmonitored
from blockwright.prune.selection import Patterns, matching


def sparse_layers(
    model: nn.Module, block: BlockLike | None, include: Patterns, exclude: Patterns
) -> dict[str, Linear]:
    """A model with none has its linear layers replaced by ones with every `block` present."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if block is not None and not any(isinstance(module, Linear) for module in model.modules()):
        goal = SparsityTarget(0, as_block(block), False)
        prune_once(model, goal, None, None, include, exclude, Unmonitored())
    layers = find_layers(model)
    chosen = set(layers) if include is None else matching(layers, include, "include")
    chosen -= matching(layers, exclude, "exclude")
    # Layers that share their values share their layout, so one stands for all.
    by_values = {
        id(layer.values): (names[0], layer)
        for layer, names in layers.items()
        if layer in chosen and isinstance(layer, Linear)
    }
    if not by_values:
        raise ValueError(f"{type(model).__name__} has no sparse layer to work on; use bw.sparsify")
    return dict(by_values.values())


def check_optimizers(layers: Iterable[Linear], optimizers: Iterable[Optimizer]) -> None:
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"expected a torch.optim.Optimizer, got {type(optimizer).__name__}")
    held = {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}
    if not any(id(layer.values) in held for layer in layers):
        raise ValueError(
            "pass the optimiser that trains the sparse layers; make it after they were made sparse"
        )


def block_sums(layer: Linear, first: Tensor, second: Tensor) -> Tensor:
    """Each block's sum of products, in fp32 or wider, without the padding."""
    real = torch.promote_types(first.dtype, torch.float32)
    products = shards.local(first).detach().to(real) * shards.local(second).detach()
    layout = layer.layout
    if layout.shape[0] % layout.block[0] or layout.shape[1] % layout.block[1]:
        places = blocks.block_rows_of(layer.row_starts, layout.nnz), layer.block_cols
        rows, cols = (shards.local_rows(own, first) for own in places)
        products = blocks.without_padding(products, rows, cols, layout.shape)
    return shards.gather_whole(shards.from_parts(products.sum((1, 2)), first))


def scale_blocks(layer: Linear, factors: Tensor) -> None:
    values = layer.values
    shards.local(values).detach().mul_(shards.local_rows(factors, values)[:, None, None])


def keep_blocks(layer: Linear, kept: Tensor, optimizers: Iterable[Optimizer]) -> None:
    old, own = layer.layout, kept.numpy(force=True)
    starts = np.concatenate([[0], own.cumsum()])[old.row_starts]
    layout = Layout.from_compressed(starts, old.block_cols[own], old.shape, old.block)
    set_layout(layer, layout, optimizers=optimizers)


def with_gate(args: tuple[Any, ...], kwargs: dict[str, Any], gate: Tensor) -> Any:
    """The arguments of a layer's call, with any gate of the caller's multiplied by this one."""
    given = args[1] if len(args) > 1 else kwargs.get("gate")
    return args[:1], {**kwargs, "gate": gate if given is None else gate * given}
