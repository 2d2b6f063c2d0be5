"""What the methods that change a pattern during training share."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from blockwright.interop import shards
from blockwright.layout import Layout
from blockwright.layout.geometry import BlockLike, as_block
from blockwright.nn import Linear, StackedLinear, blocks
from blockwright.nn.io.saving import require_module
from blockwright.nn.layer import SparseLayer
from blockwright.nn.relayout import set_layout
from blockwright.prune.layers import find_layers
from blockwright.prune.oneshot import NothingToPruneError, prune_once
from blockwright.prune.report import note_of
from blockwright.prune.second_order import NullMonitor, SparsityTarget
from blockwright.prune.selection import Patterns, match_layers


def _is_sparse(module: nn.Module) -> bool:
    """A mixture of ours is a stack of blocks even before it is pruned."""
    if isinstance(module, StackedLinear):
        return module.layout.density < 1 or note_of(module) is not None
    return isinstance(module, SparseLayer)


def block_size(layer: SparseLayer) -> int:
    return math.prod(layer.values.shape[1:])


def prepare_sparse_layers(
    model: nn.Module,
    block: BlockLike | None,
    include: Patterns,
    exclude: Patterns,
    *,
    takes_experts: bool = False,
) -> dict[str, SparseLayer]:
    """The sparse layers that the patterns choose, by name.

    Given a `block`, a model with no `Linear` first gets those, with every block present. With no
    sparse layer at all, it also gets sparse convolutions and experts.
    """
    require_module(model)
    if block is not None and not any(isinstance(module, Linear) for module in model.modules()):
        target, is_dense = (
            SparsityTarget(0, as_block(block), False),
            not any(map(_is_sparse, model.modules())),
        )
        kinds = {"convolutions": is_dense, "experts": is_dense and takes_experts}
        with suppress(*[NothingToPruneError] * (not is_dense)):
            prune_once(model, target, None, None, include, exclude, NullMonitor(), **kinds)  # type: ignore[arg-type]
    layers = find_layers(model)
    chosen = set(layers) if include is None else match_layers(layers, include, "include")
    chosen -= match_layers(layers, exclude, "exclude")
    # Layers that share their values share their layout, so one stands for all.
    by_values = {
        id(layer.values): (names[0], layer)
        for layer, names in layers.items()
        if layer in chosen
        and isinstance(layer, SparseLayer)
        and (takes_experts or not isinstance(layer, StackedLinear))
    }
    if not by_values:
        has_experts = any(isinstance(layer, StackedLinear) for layer in layers)
        advice = "this does not reach experts" if has_experts else "use bw.sparsify"
        raise ValueError(f"{type(model).__name__} has no sparse layer to work on; {advice}")
    return dict(by_values.values())


def check_optimizers(layers: Iterable[SparseLayer], optimizers: Iterable[Optimizer]) -> None:
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"expected a torch.optim.Optimizer, got {type(optimizer).__name__}")
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    held = {id(p) for group in groups for p in group["params"]}
    if not any(id(layer.values) in held for layer in layers):
        raise ValueError(
            "pass the optimiser that trains the sparse layers; make it after they were made sparse"
        )


def block_sums(layer: SparseLayer, first: Tensor, second: Tensor) -> Tensor:
    """Each block's sum of products, in fp32 or wider, without the padding."""
    dtype = torch.promote_types(first.dtype, torch.float32)
    products = shards.local(first).detach().to(dtype) * shards.local(second).detach()
    layout = layer.layout
    if layout.shape[0] % layout.block[0] or layout.shape[1] % layout.block[1]:
        coordinates = blocks.block_rows_of(layer.row_starts, layout.nnz), layer.block_cols
        rows, cols = (shards.local_rows(indices, first) for indices in coordinates)
        products = blocks.without_padding(products, rows, cols, layer._structure()[2])
    return shards.gather_whole(shards.from_parts(products.sum((1, 2)), first))


def scale_blocks(layer: SparseLayer, factors: Tensor) -> None:
    values = layer.values
    shards.local(values).detach().mul_(shards.local_rows(factors, values)[:, None, None])


def keep_blocks(layer: SparseLayer, kept: Tensor, optimizers: Iterable[Optimizer]) -> None:
    old, is_kept = layer.layout, kept.numpy(force=True)
    starts = np.concatenate([[0], is_kept.cumsum()])[old.row_starts]
    layout = Layout.from_compressed(starts, old.block_cols[is_kept], old.shape, old.block)
    set_layout(layer, layout, optimizers=optimizers)


def with_gate(
    layer: SparseLayer, args: tuple[Any, ...], kwargs: dict[str, Any], gate: Tensor
) -> Any:
    """The arguments of a layer's call, with any gate of the caller's multiplied by this one."""
    callers_gate = kwargs.get("gate")
    if isinstance(layer, Linear) and len(args) > 1:
        args, callers_gate = args[:1], args[1]
    return args, {**kwargs, "gate": gate if callers_gate is None else gate * callers_gate}
