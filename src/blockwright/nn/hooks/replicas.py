"""Which ranks hold a copy or a part of a layer, and guards for `DistributedDataParallel`.

That wrapper overwrites layouts that differ with the first rank's, and once a parameter has changed
size it no longer averages its gradient. Neither gives an error, so each wrapper is watched from the
moment that it takes a model with sparse layers.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from blockwright.interop.ranks import ALONE, Ranks
from blockwright.layout import Layout
from blockwright.nn.layer_state import INDEX_NAMES

if TYPE_CHECKING:
    from blockwright.nn.layer import SparseLayer


class _Copies(NamedTuple):
    ranks: Ranks
    release: weakref.WeakMethod[Callable[[], None]] | None
    """Readies a wrapper that can follow a change of size. PyTorch's own cannot."""


_copies: weakref.WeakKeyDictionary[nn.Module, _Copies] = weakref.WeakKeyDictionary()
_parts: weakref.WeakKeyDictionary[nn.Module, Ranks] = weakref.WeakKeyDictionary()


def sparse_layers_of(model: nn.Module) -> dict[str, SparseLayer]:
    from blockwright.nn.layer import SparseLayer

    return {name: own for name, own in model.named_modules() if isinstance(own, SparseLayer)}


def note_copies(model: nn.Module, ranks: Ranks, release: Callable[[], None] | None = None) -> None:
    for layer in sparse_layers_of(model).values():
        _copies[layer] = _Copies(ranks, release and weakref.WeakMethod(release))


def note_part(layer: nn.Module, ranks: Ranks) -> None:
    _parts[layer] = ranks


def is_part(layer: nn.Module) -> bool:
    return layer in _parts


def split_parameters() -> dict[Tensor, Ranks]:
    """Those of which each of some ranks has a different part."""
    return {own: ranks for layer, ranks in _parts.items() for own in layer.parameters()}


def ranks_of(layer: nn.Module) -> Ranks:
    """Those that train copies of this layer, and must agree on its layout."""
    return _copies[layer].ranks if layer in _copies and dist.is_initialized() else ALONE


def _release_of(layer: nn.Module) -> Callable[[], None] | None:
    reference = _copies[layer].release if layer in _copies else None
    return reference() if reference else None


def _is_under_fsdp(layer: nn.Module) -> bool:
    return "_is_fsdp_managed_module" in vars(layer)


def can_resize(layer: nn.Module) -> bool:
    """Whether training can go on after the number of its blocks has changed."""
    is_wrapped = ranks_of(layer).group is not None or _is_under_fsdp(layer)
    return not is_wrapped or _release_of(layer) is not None


def before_new_layout(layer: nn.Module) -> None:
    if release := _release_of(layer):
        release()
    elif _is_under_fsdp(layer):
        raise RuntimeError(
            "fully_shard would put the old blocks back, so this layer's layout cannot change; "
            "shard the model through blockwright.distributed.ShardedDataParallel"
        )


def fingerprint(layers: Iterable[SparseLayer]) -> int:
    """48 bits that are the same wherever the layouts are."""
    known = repr([own.layout._fingerprint for own in layers]).encode()
    return int.from_bytes(hashlib.blake2b(known, digest_size=6).digest())


def require_same_layouts(model: nn.Module, ranks: Ranks) -> None:
    """A collective. The error is raised on every rank."""
    layouts = {name: own.layout for name, own in sparse_layers_of(model).items()}
    summaries = {name: (own._fingerprint, _described(own)) for name, own in layouts.items()}
    if difference := ranks.first_difference(summaries, absent=(0, "no such sparse layer")):
        name, rank, (_, ours), (_, theirs) = difference
        found = "as many in other places" if ours == theirs else theirs
        raise ValueError(
            f"layer {name!r} differs between ranks: rank 0 has {ours}, and rank {rank} "
            f"has {found}; give patterns a seed, and give sparsify the process group"
        )


def _described(layout: Layout) -> str:
    (outs, ins), (rows, cols) = layout.shape, layout.block
    return f"{layout.nnz} blocks of {rows}x{cols} in a {outs}x{ins} matrix"


class _SizeGuard:
    def __init__(self, layers: dict[str, SparseLayer]) -> None:
        self._known = [(name, own, own.values.shape) for name, own in layers.items()]

    def __call__(self, wrapper: Any, args: object) -> None:
        for name, layer, shape in self._known:
            if layer.values.shape != shape:
                raise RuntimeError(
                    f"layer {name!r} has changed size since DistributedDataParallel wrapped it, "
                    "so the ranks would drift apart; wrap the model again, or use "
                    "blockwright.distributed.DataParallel, which does"
                )


def on_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """The wrapper takes its model before it sends anything."""
    if not isinstance(parent, DistributedDataParallel) or child is None or name != "module":
        return
    if layers := sparse_layers_of(child):
        ranks = Ranks(parent.process_group)
        require_same_layouts(child, ranks)
        note_copies(child, ranks)
        for layer in layers.values():
            # Thin blocks have two spellings of one order, and it warns if a gradient has the other.
            values, (_, rows, cols) = layer.values.detach(), layer.values.shape
            if values.mT.is_contiguous():
                layer.values.data = values.as_strided(values.shape, (rows * cols, 1, rows))
        # It would send them before every step.
        indices = (f"{own}.{index}".lstrip(".") for own in layers for index in INDEX_NAMES)
        parent.parameters_to_ignore.update(indices)
        parent.register_forward_pre_hook(_SizeGuard(layers))
