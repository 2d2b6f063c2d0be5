"""Checkpoints that load at any world size.

Whatever the ranks hold, the files describe the whole model: `model.NAME` for its state,
`optimizer.N.NAME.KEY` for optimisers' tensors, `notes` for all else, and `extra.RANK`.
"""

import hashlib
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
from blockwright.distributed.state import WholeModelView, join_names, unwrap_model
from blockwright.distributed.tensor_parallel import RowParallel
from blockwright.interop import shards
from blockwright.interop.ranks import Ranks
from blockwright.nn.hooks import replicas, tracking
from blockwright.nn.io.saving import describe_layers
from blockwright.nn.relayout import as_optimizers

FORMAT_VERSION = 1
MODEL_PREFIX = "model."


def even_shards_template(view: WholeModelView, name: str, like: Tensor) -> Tensor:
    """A tensor in equal shards over a split layer's ranks. PyTorch can cut such tensors anew."""
    group: Any = view.splits[name.rpartition(".")[0]]._ranks.group
    mesh = DeviceMesh.from_group(group, like.device.type)
    return empty(1, device_mesh=mesh, placements=[Shard(0)])


def _make_storable(view: WholeModelView, name: str, tensor: Tensor) -> Tensor:
    if not view.is_split(name):
        return tensor
    return shards.shard_like(view.gather(name, tensor), even_shards_template(view, name, tensor))


def group_names(optimizer: Optimizer, view: WholeModelView) -> list[list[str]]:
    """The names of the parameters in each of the optimiser's groups."""
    names = view.parameter_names()
    if any(p not in names for group in optimizer.param_groups for p in group["params"]):
        raise ValueError(
            f"{type(optimizer).__name__} has a parameter that is not the model's; "
            "make it after the model is pruned, split or sharded, and give any other parameters "
            "an optimiser of their own, whose state_dict goes in extra"
        )
    return [[names[p] for p in group["params"]] for group in optimizer.param_groups]


def _describe_optimizer(
    optimizer: Optimizer, prefix: str, view: WholeModelView, tensors: dict[str, Tensor]
) -> dict[str, Any]:
    """Its groups and its scalar state. The rest of its state is added to `tensors`."""
    tracking.check_states(optimizer)
    groups, states = [], {}
    for group, names in zip(optimizer.param_groups, group_names(optimizer, view), strict=True):
        groups.append(group | {"params": names})
        for name, parameter in zip(names, group["params"], strict=True):
            small = dict(optimizer.state.get(parameter, {}))
            small.pop(tracking.STAMP, None)
            large = [key for key, t in small.items() if isinstance(t, Tensor) and t.ndim]
            for key in large:
                if view.is_split(name) and small[key].shape != parameter.shape:
                    raise ValueError(
                        f"{type(optimizer).__name__}'s {key!r} is not shaped as {name!r} is, "
                        "so the ranks' parts of it cannot be joined"
                    )
                tensors[f"{prefix}.{name}.{key}"] = _make_storable(view, name, small.pop(key))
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
    """Add a checkpoint of a model and its optimisers to a folder. Every rank calls this.

    The checkpoint describes the whole model, so `load_checkpoint` reads it at any world size, and
    under any of this package's wrappers or none. It also works in a single process.

    Args:
        model: The model, which may be wrapped, sharded or split.
        path: A folder that all ranks share. The checkpoint is the next `blockwright-N` inside it.
        optimizers: The optimisers to save. They must hold only the model's parameters.
        extra: Anything else to keep, such as the step and a pruner's `state_dict`: tensors,
            numbers, strings, and lists and dicts of them. Each rank may give its own.
        keep: Once the new checkpoint is complete, all but the last `keep` are deleted, and so are
            unfinished ones. None keeps every complete one.
        group: The process group. The default is all ranks.

    Returns:
        The new checkpoint's folder.

    Raises:
        TypeError: `extra` holds something else than the above, or an argument has the wrong type.
        ValueError: The ranks' layouts differ, an optimiser has a parameter that is not the model's,
            or its state for a split layer cannot be joined, as Adafactor's cannot.
        RuntimeError: An optimiser holds state for a layout that its layer no longer has.
        OSError: A rank cannot see the folder, or cannot write to it.
    """
    keep, ranks = keep if keep is None else as_int(keep, "keep", 1), Ranks.of(group)
    if not isinstance(extra, Mapping | None):
        raise TypeError(f"extra must be a dict, got {type(extra).__name__}")
    view = WholeModelView(unwrap_model(model))
    if not ranks.agree(replicas.fingerprint(view.layouts())):
        # Otherwise PyTorch would take each tensor from whichever rank it likes.
        replicas.require_same_layouts(view.model, ranks)
    tensors, objects = {}, {}
    for name, value in view.state().items():
        if isinstance(value, Tensor):
            tensors[MODEL_PREFIX + name] = _make_storable(view, name, value)
        else:
            objects[name] = value
    local_layers, attention = describe_layers(view.model)
    layers = {}
    for local_name, activation in local_layers.items():
        name = view.whole_name(join_names(local_name, "values")).rpartition(".")[0]
        split = view.splits.get(name)
        layers[name] = split.activation if isinstance(split, RowParallel) else activation
    notes = {
        "format_version": FORMAT_VERSION,
        "ranks": ranks.size,
        "objects": objects,
        "layers": layers,
        "attention": attention,
        "owners": {name: layer._split.owners.tolist() for name, layer in view.splits.items()},
        "optimizers": [
            _describe_optimizer(optimizer, f"optimizer.{number}", view, tensors)
            for number, optimizer in enumerate(as_optimizers(optimizers))
        ],
    }
    extra_bytes = storage.serialize(dict(extra or {}))
    digests = ranks.from_each(hashlib.sha256(extra_bytes.numpy().data).digest())
    if not ranks.rank or digests[ranks.rank] != digests[0]:
        tensors[f"extra.{ranks.rank}"] = extra_bytes
    if not ranks.rank:
        tensors["notes"] = storage.serialize(notes)
    return storage.write(tensors, Path(path), keep, ranks)
