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
from blockwright.nn.io.saving import require_module
from blockwright.nn.relayout import set_layout
from blockwright.prune.layers import find_layers
from blockwright.prune.oneshot import prune_once
from blockwright.prune.second_order import NullMonitor, SparsityTarget
from blockwright.prune.selection import Patterns, match_layers


def prepare_sparse_layers(
    model: nn.Module, block: BlockLike | None, include: Patterns, exclude: Patterns
) -> dict[str, Linear]:
    """The sparse layers that the patterns choose, by name.

    Given a `block`, a model with none first has its linear layers replaced by sparse ones with
    every block present.
    """
    require_module(model)
    if block is not None and not any(isinstance(module, Linear) for module in model.modules()):
        target = SparsityTarget(0, as_block(block), False)
        prune_once(model, target, None, None, include, exclude, NullMonitor())
    layers = find_layers(model)
    chosen = set(layers) if include is None else match_layers(layers, include, "include")
    chosen -= match_layers(layers, exclude, "exclude")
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
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    held = {id(p) for group in groups for p in group["params"]}
    if not any(id(layer.values) in held for layer in layers):
        raise ValueError(
            "pass the optimiser that trains the sparse layers; make it after they were made sparse"
        )


def block_sums(layer: Linear, first: Tensor, second: Tensor) -> Tensor:
    """Each block's sum of products, in fp32 or wider, without the padding."""
    dtype = torch.promote_types(first.dtype, torch.float32)
    products = shards.local(first).detach().to(dtype) * shards.local(second).detach()
    layout = layer.layout
    if layout.shape[0] % layout.block[0] or layout.shape[1] % layout.block[1]:
        coordinates = blocks.block_rows_of(layer.row_starts, layout.nnz), layer.block_cols
        rows, cols = (shards.local_rows(indices, first) for indices in coordinates)
        products = blocks.without_padding(products, rows, cols, layout.shape)
    return shards.gather_whole(shards.from_parts(products.sum((1, 2)), first))


def scale_blocks(layer: Linear, factors: Tensor) -> None:
    values = layer.values
    shards.local(values).detach().mul_(shards.local_rows(factors, values)[:, None, None])


def keep_blocks(layer: Linear, kept: Tensor, optimizers: Iterable[Optimizer]) -> None:
    old, is_kept = layer.layout, kept.numpy(force=True)
    starts = np.concatenate([[0], is_kept.cumsum()])[old.row_starts]
    layout = Layout.from_compressed(starts, old.block_cols[is_kept], old.shape, old.block)
    set_layout(layer, layout, optimizers=optimizers)


def with_gate(args: tuple[Any, ...], kwargs: dict[str, Any], gate: Tensor) -> Any:
    """The arguments of a layer's call, with any gate of the caller's multiplied by this one."""
    callers_gate = args[1] if len(args) > 1 else kwargs.get("gate")
    return args[:1], {**kwargs, "gate": gate if callers_gate is None else gate * callers_gate}
