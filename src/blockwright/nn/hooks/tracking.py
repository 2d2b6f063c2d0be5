"""Catching optimiser state that belongs to a layout the layer no longer has.

A layer keeps its parameter object when its layout changes, so an optimiser may be built before a
checkpoint is loaded. The price is that old moments could land on other blocks. So each step leaves
a fingerprint of the layout in the state, where it travels with the optimiser's `state_dict`, and
the next step checks it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from blockwright.layout import Layout
from blockwright.nn.hooks import replicas

if TYPE_CHECKING:
    from blockwright.nn.layer import SparseLayer

STAMP = "blockwright_layout"

_layers: weakref.WeakValueDictionary[int, SparseLayer] = weakref.WeakValueDictionary()


def track(layer: SparseLayer) -> None:
    _install_hooks()
    _layers[id(layer)] = layer


def layers_sharing_values(layer: SparseLayer) -> list[SparseLayer]:
    """`layer`, and every other layer whose `values` are tied to its own."""
    values = layer.values
    others = (other for other in _live_layers() if other is not layer)
    return [layer, *(other for other in others if other._parameters.get("values") is values)]


def layers_by_values() -> dict[Tensor, SparseLayer]:
    found = ((own._parameters.get("values"), own) for own in _live_layers())
    return {values: layer for values, layer in found if values is not None}


def stamp(state: dict[str, Any], layout: Layout) -> None:
    # An int, because loading an optimiser's state casts tensors and takes strings apart.
    state[STAMP] = layout._fingerprint


def is_stale(state: dict[str, Any], layout: Layout) -> bool:
    return STAMP in state and state[STAMP] != layout._fingerprint


def _live_layers() -> Iterator[SparseLayer]:
    for reference in _layers.valuerefs():
        if (layer := reference()) is not None:
            yield layer


def _states(optimizer: Optimizer) -> Iterator[tuple[SparseLayer, dict[str, Any]]]:
    # L-BFGS keeps the history of all parameters under the first one.
    pooled = isinstance(optimizer, torch.optim.LBFGS)
    members = {id(p) for p in optimizer.param_groups[0]["params"]} if pooled else ()
    for layer in _live_layers():
        values = layer._parameters.get("values")
        # Other optimisers take an empty state to mean that they must set it up.
        if values is not None and (optimizer.state.get(values) or id(values) in members):
            yield layer, optimizer.state[values]


def check_states(optimizer: Optimizer, *_: Any) -> None:
    for layer, state in _states(optimizer):
        if is_stale(state, layer.layout):
            raise RuntimeError(
                f"{type(optimizer).__name__} holds state for another layout than that of {layer}; "
                "pass the optimiser to set_layout(..., optimizers=...), load the optimiser state "
                "that was saved with this layout, or make a new optimiser"
            )


def _match_strides(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Store the gradient and state of `values` as it is stored, for fused optimisers.

    They walk these tensors in memory order, and state that comes from a file is often row-major.
    """
    fused = {
        id(p) for group in optimizer.param_groups if group.get("fused") for p in group["params"]
    }
    for layer in _live_layers() if fused else ():
        values = layer._parameters.get("values")
        if values is None or id(values) not in fused:
            continue
        if values.grad is not None:
            values.grad = _stored_like(values, values.grad)
        state = optimizer.state.get(values, {})
        state.update({name: _stored_like(values, entry) for name, entry in state.items()})


def _stored_like(values: Tensor, entry: Any) -> Any:
    if isinstance(entry, Tensor) and entry.shape == values.shape:
        steps = zip(values.shape, values.stride(), entry.stride(), strict=True)
        if any(size > 1 and ours != theirs for size, ours, theirs in steps):
            return torch.empty_like(values, dtype=entry.dtype).copy_(entry.detach())
    return entry


def stamp_states(optimizer: Optimizer, *_: Any) -> None:
    for layer, state in _states(optimizer):
        stamp(state, layer.layout)


@functools.cache
def _install_hooks() -> None:
    register_module_module_registration_hook(replicas.on_submodule)
    # Unlike torch.compiler.disable, this form does not import the compiler until it is called.
    register_optimizer_step_pre_hook(_disable_dynamo(check_states))
    register_optimizer_step_pre_hook(_disable_dynamo(_match_strides))
    register_optimizer_step_post_hook(_disable_dynamo(stamp_states))
