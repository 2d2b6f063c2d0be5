"""PyTorch's data-parallel wrappers, made again whenever the model's layouts require it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

from blockwright.distributed import unsharding
from blockwright.interop import shards
from blockwright.interop.ranks import Ranks
from blockwright.nn.hooks import replicas
from blockwright.nn.io.saving import require_module
from blockwright.nn.matrix import SparseMatrix


def joined(group: Any) -> Ranks:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("call torch.distributed.init_process_group first, in every process")
    return Ranks.of(group)


def check_layouts(model: nn.Module, *, group: Any = None) -> None:
    """Raise `ValueError` on every rank, naming the layer, unless all have the same layouts."""
    require_module(model)
    replicas.require_same_layouts(model, joined(group))


class Following(nn.Module):
    """What both wrappers share: before each pass, they catch up with the model's layouts."""

    _ranks: Ranks

    def __init__(self, model: nn.Module, always_check: bool) -> None:
        super().__init__()
        require_module(model)
        if any(
            isinstance(own, Following | FSDPModule | DistributedDataParallel)
            for own in model.modules()
        ):
            raise ValueError(f"give {type(self).__name__} the plain model; this one is wrapped")
        self.module, self._always_check = model, always_check
        self._checked = replicas.fingerprint(layer.layout for layer in self._layers)

    @property
    def _layers(self) -> list[SparseMatrix]:
        return list(replicas.sparse_layers_of(self.module).values())

    def _check_layers(self, layers: list[SparseMatrix]) -> None:
        """Called before each pass."""

    def _release(self) -> None:
        """Called before a layout changes."""

    def _wrapped(self) -> nn.Module:
        raise NotImplementedError

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        layers = self._layers
        self._check_layers(layers)
        now = replicas.fingerprint(layer.layout for layer in layers)
        is_due = now != self._checked or (self._always_check and torch.is_grad_enabled())
        if is_due and not self._ranks.agree(now):
            replicas.require_same_layouts(self.module, self._ranks)
        self._checked = now
        return self._wrapped()(*args, **kwargs)


class DataParallel(Following):
    """`DistributedDataParallel` for a model whose layers may change size. Call this, not the model.

    `wrap` makes PyTorch's wrapper, with any options and hooks, and is called again after each such
    change. With `always_check`, ranks compare layouts before every training pass, and otherwise
    only after their own have changed.
    """

    def __init__(
        self,
        model: nn.Module,
        wrap: Callable[[nn.Module], DistributedDataParallel] = DistributedDataParallel,
        *,
        always_check: bool = True,
    ) -> None:
        super().__init__(model, always_check)
        joined(None)
        self._wrap, self._syncs = wrap, True
        self._made: tuple[object, DistributedDataParallel] | None = None
        self._wrapped()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Without gradients nothing is sent, so one rank may evaluate alone.
        return (super().forward if torch.is_grad_enabled() else self.module)(*args, **kwargs)

    def _wrapped(self) -> nn.Module:
        # The last wrapper keeps its parameters alive, so none of these numbers is used again.
        shapes = [(id(own), own.shape) for own in self.module.parameters()]
        if self._made is None or self._made[0] != shapes:
            if self._made is not None:
                self._made[1]._remove_autograd_hooks()
            self._made = None  # its buckets are as large as the model
            wrapper = self._wrap(self.module)
            if not isinstance(wrapper, DistributedDataParallel):
                raise TypeError(
                    f"wrap must return a DistributedDataParallel, got {type(wrapper).__name__}"
                )
            self._made, self._ranks = (shapes, wrapper), Ranks(wrapper.process_group)
            replicas.register_replicas(self.module, self._ranks, self._release)
        self._made[1].require_backward_grad_sync = self._syncs
        return self._made[1]

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients add up on each rank, until the first pass after this block."""
        before, self._syncs = self._syncs, False
        try:
            yield
        finally:
            self._syncs = before


class ShardedDataParallel(Following):
    """FSDP2 for a model whose layouts may change. Call this, and make the optimiser afterwards.

    `wrap` applies `fully_shard` to the model and any of its parts, and nothing else. It is called
    again after each change. `group` holds every rank of its mesh.
    """

    def __init__(
        self,
        model: nn.Module,
        wrap: Callable[[nn.Module], object] = fully_shard,
        *,
        group: Any = None,
        always_check: bool = True,
    ) -> None:
        super().__init__(model, always_check)
        if any(map(replicas.is_part, model.modules())):
            raise ValueError("tensor-parallel layers cannot be sharded again; use DataParallel")
        self._wrap, self._ranks, self._is_on = wrap, joined(group), True
        replicas.require_same_layouts(model, self._ranks)
        for layer in self._layers:
            layer.values.data = layer.values.detach().contiguous()  # as FSDP demands
        self._freeze_empty_layers()
        wrap(model)
        if not any(map(shards.is_sharded, model.parameters())):
            raise ValueError("wrap sharded nothing; it must call fully_shard on the model")
        replicas.register_replicas(model, self._ranks, self._release)
        self._sharded = self._layers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = super().forward(*args, **kwargs)
        if not torch.is_grad_enabled():
            unsharding.show_shards(self.module)
        return result

    def _check_layers(self, layers: list[SparseMatrix]) -> None:
        if layers != self._sharded:
            raise RuntimeError("a layer was replaced after the model was sharded; do that first")

    def _freeze_empty_layers(self) -> None:
        """FSDP fails on a gradient with no elements."""
        self._emptied = [
            own for own in self._layers if own.values.requires_grad and not own.layout.nnz
        ]
        for layer in self._emptied:
            layer.values.requires_grad_(False).grad = None

    def _release(self) -> None:
        if self._is_on:
            unsharding.take_off(self.module)
            for layer in self._emptied:
                layer.values.requires_grad_()
            self._is_on = False

    def _wrapped(self) -> nn.Module:
        if not self._is_on:
            self._freeze_empty_layers()
            unsharding.put_on(self.module, self._wrap)
            self._is_on = True
        return self.module
