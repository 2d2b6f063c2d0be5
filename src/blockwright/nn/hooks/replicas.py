"""Which ranks hold a copy or a part of a layer, and guards for `DistributedDataParallel`.

That wrapper overwrites layouts that differ with the first rank's, and once a parameter has changed
size it no longer averages its gradient. Neither gives an error, so each wrapper is watched from the
moment that it takes a model with sparse layers.
"""

import hashlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from blockwright.interop.compat import is_under_fsdp
from blockwright.interop.ranks import ALONE, Ranks
from blockwright.layout import Layout
from blockwright.nn.layer_state import INDEX_NAMES
from blockwright.nn.matrix import SparseMatrix


class _Replicas(NamedTuple):
    ranks: Ranks
    release: "weakref.WeakMethod[Callable[[], None]] | None"
    """Called before the layout changes, if the wrapper can follow that. PyTorch's cannot."""


_replicas: weakref.WeakKeyDictionary[nn.Module, _Replicas] = weakref.WeakKeyDictionary()
_parts: weakref.WeakKeyDictionary[nn.Module, Ranks] = weakref.WeakKeyDictionary()


def sparse_layers_of(model: nn.Module) -> dict[str, SparseMatrix]:
    modules = model.named_modules()
    return {name: module for name, module in modules if isinstance(module, SparseMatrix)}


def register_replicas(
    model: nn.Module, ranks: Ranks, release: Callable[[], None] | None = None
) -> None:
    for layer in sparse_layers_of(model).values():
        _replicas[layer] = _Replicas(ranks, release and weakref.WeakMethod(release))


def register_part(layer: nn.Module, ranks: Ranks) -> None:
    _parts[layer] = ranks


def is_part(layer: nn.Module) -> bool:
    return layer in _parts


def split_parameters() -> dict[Tensor, Ranks]:
    """The parameters of tensor-parallel layers, each with the ranks that hold its other parts."""
    return {shard: ranks for layer, ranks in _parts.items() for shard in layer.parameters()}


def ranks_of(layer: nn.Module) -> Ranks:
    """The ranks that train copies of this layer, and must agree on its layout."""
    return _replicas[layer].ranks if layer in _replicas and dist.is_initialized() else ALONE


def _release_of(layer: nn.Module) -> Callable[[], None] | None:
    reference = _replicas[layer].release if layer in _replicas else None
    return reference() if reference else None


def can_resize(layer: nn.Module) -> bool:
    """Whether training can go on after the number of its blocks has changed."""
    is_wrapped = ranks_of(layer).group is not None or is_under_fsdp(layer)
    return not is_wrapped or _release_of(layer) is not None


def before_new_layout(layer: nn.Module) -> None:
    if release := _release_of(layer):
        release()
    elif is_under_fsdp(layer):
        raise RuntimeError(
            "fully_shard would put the old blocks back, so this layer's layout cannot change; "
            "shard the model through blockwright.distributed.ShardedDataParallel"
        )


def fingerprint(layouts: Iterable[Layout]) -> int:
    """48 bits that are equal on all ranks whose layouts are, and that cost little to compare."""
    text = repr([layout._fingerprint for layout in layouts])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest())


def require_same_layouts(model: nn.Module, ranks: Ranks) -> None:
    """A collective. The error is raised on every rank."""
    summaries = {name: _summarize(layer.layout) for name, layer in sparse_layers_of(model).items()}
    if difference := ranks.first_difference(summaries, absent=(0, "no such sparse layer")):
        name, rank, (_, ours), (_, theirs) = difference
        theirs = "as many in other places" if ours == theirs else theirs
        raise ValueError(
            f"layer {name!r} differs between ranks: rank 0 has {ours}, and rank {rank} "
            f"has {theirs}; give patterns a seed, and give sparsify the process group"
        )


def _summarize(layout: Layout) -> tuple[int, str]:
    (outs, ins), (rows, cols) = layout.shape, layout.block
    return layout._fingerprint, f"{layout.nnz} blocks of {rows}x{cols} in a {outs}x{ins} matrix"


class _SizeGuard:
    def __init__(self, layers: dict[str, SparseMatrix]) -> None:
        self._shapes = [(name, layer, layer.values.shape) for name, layer in layers.items()]

    def __call__(self, wrapper: Any, args: object) -> None:
        for name, layer, shape in self._shapes:
            if layer.values.shape != shape:
                raise RuntimeError(
                    f"layer {name!r} has changed size since DistributedDataParallel wrapped it, "
                    "so the ranks would drift apart; wrap the model again, or use "
                    "blockwright.distributed.DataParallel, which does"
                )


def guard_ddp(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A hook on every new submodule. DDP registers its model before it sends anything."""
    if not isinstance(parent, DistributedDataParallel) or child is None or name != "module":
        return
    if layers := sparse_layers_of(child):
        ranks = Ranks(parent.process_group)
        require_same_layouts(child, ranks)
        register_replicas(child, ranks)
        for layer in layers.values():
            # Thin blocks allow two sets of strides, and DDP warns if a gradient has the other.
            values, (_, rows, cols) = layer.values.detach(), layer.values.shape
            if values.mT.is_contiguous():
                layer.values.data = values.as_strided(values.shape, (rows * cols, 1, rows))
        # Otherwise DDP would broadcast the indices before every step.
        indices = (f"{path}.{index}".lstrip(".") for path in layers for index in INDEX_NAMES)
        parent.parameters_to_ignore.update(indices)
        parent.register_forward_pre_hook(_SizeGuard(layers))
