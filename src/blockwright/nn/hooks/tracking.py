"""Catching optimiser state that belongs to a layout the layer no longer has.

A layer keeps its parameter object when its layout changes, so an optimiser may be built before a
checkpoint is loaded. The price is that old moments could land on other blocks. So each step leaves
a fingerprint of the layout in the state, where it travels with the optimiser's `state_dict`, and
the next step checks it.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from blockwright.interop.compat import disable_compiler, parameters_of
from blockwright.layout import Layout
from blockwright.nn.hooks import replicas
from blockwright.nn.matrix import SparseMatrix

STAMP = "blockwright_layout"

_layers: weakref.WeakValueDictionary[int, SparseMatrix] = weakref.WeakValueDictionary()


def track(layer: SparseMatrix) -> None:
    _install_hooks()
    _layers[id(layer)] = layer


def _live_layers() -> Iterator[tuple[SparseMatrix, Tensor]]:
    """Each tracked layer that has a parameter `values`, with that parameter."""
    for reference in _layers.valuerefs():
        layer = reference()
        if layer is not None and (values := parameters_of(layer).get("values")) is not None:
            yield layer, values


def layers_sharing_values(layer: SparseMatrix) -> list[SparseMatrix]:
    """`layer`, and every other layer whose `values` are tied to it."""
    shared = layer.values
    tied = (other for other, values in _live_layers() if values is shared and other is not layer)
    return [layer, *tied]


def layers_by_values() -> dict[Tensor, SparseMatrix]:
    return {values: layer for layer, values in _live_layers()}


def stamp(state: dict[str, Any], layout: Layout) -> None:
    # An int, because loading an optimiser's state casts tensors and takes strings apart.
    state[STAMP] = layout._fingerprint


def is_stale(state: dict[str, Any], layout: Layout) -> bool:
    return STAMP in state and state[STAMP] != layout._fingerprint


def _states(optimizer: Optimizer) -> Iterator[tuple[SparseMatrix, dict[str, Any]]]:
    # L-BFGS keeps the history of all parameters under the first one.
    is_pooled = isinstance(optimizer, torch.optim.LBFGS)
    members = {id(p) for p in optimizer.param_groups[0]["params"]} if is_pooled else ()
    for layer, values in _live_layers():
        # Other optimisers take an empty state to mean that they must set it up.
        if optimizer.state.get(values) or id(values) in members:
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
    for _, values in _live_layers() if fused else ():
        if id(values) not in fused:
            continue
        if values.grad is not None:
            values.grad = _restride_like(values, values.grad)
        state = optimizer.state.get(values, {})
        state.update({name: _restride_like(values, tensor) for name, tensor in state.items()})


def _restride_like(values: Tensor, tensor: Any) -> Any:
    if isinstance(tensor, Tensor) and tensor.shape == values.shape:
        strides = zip(values.shape, values.stride(), tensor.stride(), strict=True)
        if any(size > 1 and ours != theirs for size, ours, theirs in strides):
            return torch.empty_like(values, dtype=tensor.dtype).copy_(tensor.detach())
    return tensor


def stamp_states(optimizer: Optimizer, *_: Any) -> None:
    for layer, state in _states(optimizer):
        stamp(state, layer.layout)


@functools.cache
def _install_hooks() -> None:
    register_module_module_registration_hook(replicas.guard_ddp)
    register_optimizer_step_pre_hook(disable_compiler(check_states))
    register_optimizer_step_pre_hook(disable_compiler(_match_strides))
    register_optimizer_step_post_hook(disable_compiler(stamp_states))
