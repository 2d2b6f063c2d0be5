"""Checkpoints that load at any world size.

Whatever the ranks hold, the files describe the whole model: `model.NAME` for its state,
`optimizer.N.NAME.KEY` for optimisers' tensors, `notes` for all else, and `extra.RANK`.
"""

import hashlib
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, empty
from torch.optim import Optimizer

from blockwright.core.arguments import as_int
from blockwright.core.files import PathLike
from blockwright.distributed import storage
from blockwright.distributed.state import WholeView, dotted, unwrapped
from blockwright.interop import shards
from blockwright.interop.ranks import Ranks
from blockwright.nn.hooks import replicas, tracking
from blockwright.nn.io.saving import structure_of
from blockwright.nn.layer_state import INDEX_NAMES
from blockwright.nn.relayout import as_optimizers

FORMAT_VERSION = 1
MODEL = "model."


def even_shards(view: WholeView, name: str, like: Tensor) -> Tensor:
    """An example of equal shards over a split layer's ranks, which the library can cut anew."""
    group: Any = view.splits[name.rpartition(".")[0]]._ranks.group
    mesh = DeviceMesh.from_group(group, like.device.type)
    return empty(1, device_mesh=mesh, placements=[Shard(0)])


def _storable(view: WholeView, name: str, own: Tensor) -> Tensor:
    if not view.is_split(name):
        return own
    return shards.shard_like(view.whole(name, own), even_shards(view, name, own))


def names_in(optimizer: Optimizer, view: WholeView) -> list[list[str]]:
    names = view.parameter_names()
    if any(own not in names for group in optimizer.param_groups for own in group["params"]):
        raise ValueError(
            f"{type(optimizer).__name__} has a parameter that is not the model's; "
            "make it after the model is pruned, split or sharded, and give any other parameters "
            "an optimiser of their own, whose state_dict goes in extra"
        )
    return [[names[own] for own in group["params"]] for group in optimizer.param_groups]


def _optimizer_notes(
    optimizer: Optimizer, prefix: str, view: WholeView, tensors: dict[str, Tensor]
) -> dict[str, Any]:
    """Its larger tensors are added to `tensors`."""
    tracking.check_states(optimizer)
    groups, states = [], {}
    for group, names in zip(optimizer.param_groups, names_in(optimizer, view), strict=True):
        groups.append(group | {"params": names})
        for name, parameter in zip(names, group["params"], strict=True):
            small = dict(optimizer.state.get(parameter, {}))
            small.pop(tracking.STAMP, None)
            large = [key for key, own in small.items() if isinstance(own, Tensor) and own.ndim]
            for key in large:
                if view.is_split(name) and small[key].shape != parameter.shape:
                    raise ValueError(
                        f"{type(optimizer).__name__}'s {key!r} is not shaped as {name!r} is, "
                        "so the ranks' parts of it cannot be joined"
                    )
                tensors[f"{prefix}.{name}.{key}"] = _storable(view, name, small.pop(key))
            states[name] = small, large
    return {"kind": type(optimizer).__name__, "groups": groups, "states": states}


def save_checkpoint(
    model: nn.Module,
    path: PathLike,
    *,
    optimizers: Iterable[Optimizer] = (),
    extra: Mapping[str, Any] | None = None,
    keep: int | None = 2,
    group: Any = None,
) -> Path:
    """Add a checkpoint to the folder `path`, which all ranks share, and return where it is.

    Every rank calls this. `extra` is plain data and tensors, such as a pruner's `state_dict`.
    Once it is whole, all but the last `keep` are deleted.
    """
    keep, ranks = keep if keep is None else as_int(keep, "keep", 1), Ranks.of(group)
    if not isinstance(extra, Mapping | None):
        raise TypeError(f"extra must be a dict, got {type(extra).__name__}")
    view = WholeView(unwrapped(model))
    state = view.state()
    prints = [
        zlib.crc32(own.cpu().numpy()) for name, own in state.items() if name.endswith(INDEX_NAMES)
    ]
    if not ranks.agree(zlib.crc32(repr(prints).encode())):
        # The library would take each tensor from whichever rank it likes.
        replicas.require_same_layouts(view.model, ranks)
    tensors = {
        MODEL + n: _storable(view, n, own) for n, own in state.items() if isinstance(own, Tensor)
    }
    layers, attention = structure_of(view.model)
    layers = {
        view.name_of(dotted(n, "values")).rpartition(".")[0]: own for n, own in layers.items()
    }
    layers |= {n: own.activation for n, own in view.splits.items() if n in layers and own._axis}  # type: ignore[misc]
    notes = {
        "format_version": FORMAT_VERSION,
        "ranks": ranks.size,
        "objects": {name: own for name, own in state.items() if not isinstance(own, Tensor)},
        "layers": layers,
        "attention": attention,
        "owners": {name: own._split.owners.tolist() for name, own in view.splits.items()},
        "optimizers": [
            _optimizer_notes(own, f"optimizer.{number}", view, tensors)
            for number, own in enumerate(as_optimizers(optimizers))
        ],
    }
    mine = storage.as_tensor(dict(extra or {}))
    sums = ranks.each(hashlib.sha256(mine.numpy().data).digest())
    if not ranks.rank or sums[ranks.rank] != sums[0]:
        tensors[f"extra.{ranks.rank}"] = mine
    if not ranks.rank:
        tensors["notes"] = storage.as_tensor(notes)
    return storage.write(tensors, Path(path), keep, ranks)
