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
from blockwright.interop import compat, shards
from blockwright.interop.ranks import Ranks
from blockwright.nn.hooks import replicas
from blockwright.nn.io.saving import require_module
from blockwright.nn.matrix import SparseMatrix


def _require_ranks(group: Any) -> Ranks:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("call torch.distributed.init_process_group first, in every process")
    return Ranks.of(group)


def check_layouts(model: nn.Module, *, group: Any = None) -> None:
    """Check that every rank has the same sparse layers, with the same layouts.

    Every rank of the group calls this, and all raise the same error.

    Args:
        model: This rank's copy of the model.
        group: The process group. The default is all ranks.

    Raises:
        ValueError: A layer differs. The message names it and the rank.
        RuntimeError: `torch.distributed.init_process_group` has not been called.
        TypeError: `model` is not a module, or `group` is not a process group.
    """
    require_module(model)
    replicas.require_same_layouts(model, _require_ranks(group))


class ParallelWrapper(nn.Module):
    """What both wrappers share: before each pass, they catch up with the model's layouts.

    Attributes:
        module: The model.
    """

    _ranks: Ranks

    def __init__(self, model: nn.Module, always_check: bool) -> None:
        super().__init__()
        require_module(model)
        wrappers = ParallelWrapper, FSDPModule, DistributedDataParallel
        if any(isinstance(module, wrappers) for module in model.modules()):
            raise ValueError(f"give {type(self).__name__} the plain model; this one is wrapped")
        self.module, self._always_check = model, always_check
        self._checked_fingerprint = replicas.fingerprint(layer.layout for layer in self._layers)

    @property
    def _layers(self) -> list[SparseMatrix]:
        return list(replicas.sparse_layers_of(self.module).values())

    def _check_layers(self, layers: list[SparseMatrix]) -> None:
        """Called before each pass."""

    def _release(self) -> None:
        """Called before a layout changes."""

    def _refresh_wrapper(self) -> nn.Module:
        """The module to call, wrapped again if the model has changed."""
        raise NotImplementedError

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model, after wrapping it again if its layers have changed.

        Args:
            *args, **kwargs: The model's arguments.

        Returns:
            The model's result.

        Raises:
            ValueError: The ranks' layouts differ. Every rank raises this, and names the layer.
            RuntimeError: Under `ShardedDataParallel`, a sparse layer was replaced after sharding.
        """
        layers = self._layers
        self._check_layers(layers)
        fingerprint = replicas.fingerprint(layer.layout for layer in layers)
        has_changed = fingerprint != self._checked_fingerprint
        needs_check = has_changed or (self._always_check and torch.is_grad_enabled())
        if needs_check and not self._ranks.agree(fingerprint):
            replicas.require_same_layouts(self.module, self._ranks)
        self._checked_fingerprint = fingerprint
        return self._refresh_wrapper()(*args, **kwargs)


class DataParallel(ParallelWrapper):
    """`DistributedDataParallel` for a model whose layers may change size, as they do in pruning.

    Call this wrapper, and not the model. After `bw.set_layout` or a pruner has resized or replaced
    a layer, it makes PyTorch's wrapper again, and optimisers stay valid. Only the blocks that are
    present are sent. Without gradients nothing is sent, so one rank may evaluate alone.

    Args:
        model: The plain model, with the same layouts on every rank.
        wrap: A function from the model to PyTorch's wrapper, which may give that any options,
            process group and hooks. It is called again after each such change.
        always_check: Whether the ranks compare layouts before every training pass. That is one
            small collective, which on a GPU waits for the device. Otherwise a rank compares only
            after its own layouts have changed.

    Raises:
        RuntimeError: `torch.distributed.init_process_group` has not been called.
        TypeError: `model` is not a module, or `wrap` returns no `DistributedDataParallel`.
        ValueError: `model` is wrapped already, or the ranks' layouts differ.
    """

    def __init__(
        self,
        model: nn.Module,
        wrap: Callable[[nn.Module], DistributedDataParallel] = DistributedDataParallel,
        *,
        always_check: bool = True,
    ) -> None:
        super().__init__(model, always_check)
        _require_ranks(None)
        self._wrap, self._syncs_gradients = wrap, True
        # The parameters' identities and shapes, and the wrapper that was made for them.
        # In a tuple, it is no submodule.
        self._ddp: tuple[object, DistributedDataParallel] | None = None
        self._refresh_wrapper()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Without gradients nothing is sent, so one rank may evaluate alone.
        return (super().forward if torch.is_grad_enabled() else self.module)(*args, **kwargs)

    def _refresh_wrapper(self) -> nn.Module:
        # The last wrapper keeps its parameters alive, so no new one can have their ids.
        shapes = [(id(parameter), parameter.shape) for parameter in self.module.parameters()]
        if self._ddp is None or self._ddp[0] != shapes:
            if self._ddp is not None:
                compat.remove_ddp_hooks(self._ddp[1])
            self._ddp = None  # its buckets are as large as the model
            wrapper = self._wrap(self.module)
            if not isinstance(wrapper, DistributedDataParallel):
                raise TypeError(
                    f"wrap must return a DistributedDataParallel, got {type(wrapper).__name__}"
                )
            self._ddp, self._ranks = (shapes, wrapper), Ranks(wrapper.process_group)
            replicas.register_replicas(self.module, self._ranks, self._release)
        self._ddp[1].require_backward_grad_sync = self._syncs_gradients
        return self._ddp[1]

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Make a context in which gradients add up on each rank, and are not sent.

        The first pass after it averages the totals. The forward pass must be inside it too.

        Yields:
            None.
        """
        before, self._syncs_gradients = self._syncs_gradients, False
        try:
            yield
        finally:
            self._syncs_gradients = before


class ShardedDataParallel(ParallelWrapper):
    """FSDP2 for a model whose layouts may change, as they do in pruning.

    Make the layers sparse first, then this wrapper, and then the optimiser. Call the wrapper, and
    not the model, on every rank, even to evaluate. When a layout changes, only that layer is ever
    gathered, and optimisers stay valid. FSDP needs contiguous parameters, so blocks that are more
    than one input wide are stored by rows, which is slower.

    Args:
        model: The plain model, with the same layouts on every rank.
        wrap: A function that applies `fully_shard` to the model and to any of its parts, along the
            first axis, and does nothing else. It is called again after each change of layout.
        group: A process group with every rank of the mesh. The default is all ranks.
        always_check: Whether the ranks compare layouts before every training pass. That is one
            small collective, which on a GPU waits for the device. Otherwise a rank compares only
            after its own layouts have changed.

    Raises:
        RuntimeError: `torch.distributed.init_process_group` has not been called.
        TypeError: `model` is not a module, or `group` is not a process group.
        ValueError: `model` is wrapped already or has tensor-parallel layers, the ranks' layouts
            differ, or `wrap` shards nothing.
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
        self._wrap, self._ranks, self._is_sharded = wrap, _require_ranks(group), True
        replicas.require_same_layouts(model, self._ranks)
        for layer in self._layers:
            layer.values.data = layer.values.detach().contiguous()  # as FSDP demands
        self._freeze_empty_layers()
        wrap(model)
        if not any(map(shards.is_sharded, model.parameters())):
            raise ValueError("wrap sharded nothing; it must call fully_shard on the model")
        replicas.register_replicas(model, self._ranks, self._release)
        self._sharded_layers = self._layers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = super().forward(*args, **kwargs)
        if not torch.is_grad_enabled():
            unsharding.reshard(self.module)
        return result

    def _check_layers(self, layers: list[SparseMatrix]) -> None:
        if layers != self._sharded_layers:
            raise RuntimeError("a layer was replaced after the model was sharded; do that first")

    def _freeze_empty_layers(self) -> None:
        """FSDP fails on a gradient with no elements."""
        self._frozen_layers = [
            layer for layer in self._layers if layer.values.requires_grad and not layer.layout.nnz
        ]
        for layer in self._frozen_layers:
            layer.values.requires_grad_(False).grad = None

    def _release(self) -> None:
        if self._is_sharded:
            unsharding.remove_fsdp(self.module)
            for layer in self._frozen_layers:
                layer.values.requires_grad_()
            self._is_sharded = False

    def _refresh_wrapper(self) -> nn.Module:
        if not self._is_sharded:
            self._freeze_empty_layers()
            unsharding.reapply_fsdp(self.module, self._wrap)
            self._is_sharded = True
        return self.module
