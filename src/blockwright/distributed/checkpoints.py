"""Checkpoints that load at any world size.

Whatever the ranks hold, the files describe the whole model: `model.NAME` for its state,
`optimizer.N.NAME.KEY` for optimisers' tensors, `notes` for all else, and `extra.RANK`.
"""

import hashlib
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, empty
from torch.optim import Optimizer

from blockwright.core.errors import FormatError
from blockwright.core.files import PathLike
from blockwright.distributed import storage
from blockwright.distributed.state import WholeView, dotted, unwrapped
from blockwright.distributed.tensor_parallel import resplit
from blockwright.interop import shards
from blockwright.interop.ranks import Ranks
from blockwright.layout import Layout
from blockwright.layout.geometry import as_int
from blockwright.nn import replicas, tracking
from blockwright.nn.checkpoint import Checkpoint
from blockwright.nn.layer import SparseLayer
from blockwright.nn.layer_state import INDEX_NAMES, stored_layout
from blockwright.nn.relayout import MATRIX_STATE, as_optimizers
from blockwright.nn.restoring import restore
from blockwright.nn.saving import structure_of

FORMAT_VERSION = 1
_MODEL = "model."


def _even(view: WholeView, name: str, like: Tensor) -> Tensor:
    """An example of equal shards over a split layer's ranks, which the library can cut anew."""
    group: Any = view.splits[name.rpartition(".")[0]]._ranks.group
    mesh = DeviceMesh.from_group(group, like.device.type)
    return empty(1, device_mesh=mesh, placements=[Shard(0)])


def _storable(view: WholeView, name: str, own: Tensor) -> Tensor:
    if not view.is_split(name):
        return own
    return shards.cut_like(view.whole(name, own), _even(view, name, own))


def _names_in(optimizer: Optimizer, view: WholeView) -> list[list[str]]:
    names = view.parameter_names()
    if any(own not in names for group in optimizer.param_groups for own in group["params"]):
        raise ValueError(
            f"{type(optimizer).__name__} has a parameter that is not the model's; "
            "make it after the model is pruned, split or sharded"
        )
    return [[names[own] for own in group["params"]] for group in optimizer.param_groups]


def _optimizer_notes(
    optimizer: Optimizer, prefix: str, view: WholeView, tensors: dict[str, Tensor]
) -> dict[str, Any]:
    """Its larger tensors are added to `tensors`."""
    tracking.check_states(optimizer)
    groups, states = [], {}
    for group, names in zip(optimizer.param_groups, _names_in(optimizer, view), strict=True):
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
        _MODEL + n: _storable(view, n, own) for n, own in state.items() if isinstance(own, Tensor)
    }
    layers, attention = structure_of(view.model)
    layers = {
        view.name_of(dotted(n, "values")).rpartition(".")[0]: own for n, own in layers.items()
    }
    layers |= {n: own.activation for n, own in view.splits.items() if n in layers and own.axis}  # type: ignore[misc]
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


class _Loading:
    """Everything is checked and read before anything changes."""

    def __init__(self, reader: storage.Reader, view: WholeView, ranks: Ranks) -> None:
        self._reader, self._view, self._state = reader, view, view.state()
        if "notes" not in reader.forms:
            raise ValueError("blockwright.distributed.save_checkpoint did not write it")
        self._forms = {
            n.removeprefix(_MODEL): own for n, own in reader.forms.items() if n.startswith(_MODEL)
        }
        extras = [own for own in {"extra.0", f"extra.{ranks.rank}"} if own in reader.forms]
        indices = [_MODEL + name for name in self._forms if name.endswith(INDEX_NAMES)]
        first = reader.read(["notes", *extras, *indices])
        self._indices = {name.removeprefix(_MODEL): first[name] for name in indices}
        self._notes = notes = storage.from_tensor(first["notes"])
        if notes["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"it has format version {notes['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}; a newer Blockwright may read it"
            )
        own = first.get(f"extra.{ranks.rank}") if notes["ranks"] == ranks.size else None
        self.extra: dict[str, Any] = storage.from_tensor(first["extra.0"] if own is None else own)

    @property
    def _strangers(self) -> set[str]:
        return {*self._forms, *self._notes["objects"]} ^ self._state.keys()

    def _layouts(self) -> dict[str, Layout]:
        layouts, view = {}, self._view
        for name in self._notes["layers"]:
            layer: Any = view.model.get_submodule(name)
            shape = (layer.out_features, layer.in_features) if name in view.splits else layer._shape
            prefix, taps = dotted(name, "_")[:-1], getattr(layer, "_taps", 1)
            try:
                layouts[name] = stored_layout(self._forms | self._indices, prefix, shape, taps)
            except ValueError as error:
                raise ValueError(f"layer {name!r}: {error}") from None
            if name in view.splits and layer._width % layouts[name].block[layer.axis]:
                raise ValueError(
                    f"layer {name!r} was split for another block shape than {layouts[name].block}"
                )
        for name, form in self._forms.items():
            wanted = view.whole_shape(name, self._state[name])
            is_sized_by_layout = name.rpartition(".")[0] in layouts and name.endswith(
                ("values", *INDEX_NAMES)
            )
            if form.shape != wanted and not is_sized_by_layout:
                raise ValueError(
                    f"{name!r} has shape {tuple(form.shape)}, but the model needs {wanted}"
                )
        return layouts

    def _room(self, key: str, name: str) -> Tensor:
        """For a stored tensor of this parameter: only a shard, if the parameter is cut up."""
        form, like = self._reader.forms[key], self._state[name]
        if self._view.is_split(name):
            like = _even(self._view, name, like)
        has_its_rows = form.shape[:1] == self._forms[name].shape[:1] and not key.endswith(
            MATRIX_STATE
        )
        if shards.is_sharded(like) and has_its_rows:
            return shards.zeros_like(like, form.shape, form.dtype)
        return torch.empty_like(form, device="cpu")

    def _optimizer_keys(self, optimizers: list[Optimizer]) -> dict[str, str]:
        """Each stored tensor's parameter."""
        stored, keys = self._notes["optimizers"], dict[str, str]()
        kinds = [[own["kind"] for own in stored], [type(own).__name__ for own in optimizers]]
        if optimizers and kinds[0] != kinds[1]:
            raise ValueError(f"it holds the optimisers {kinds[0]}, but {kinds[1]} were given")
        for number, (optimizer, notes) in enumerate(zip(optimizers, stored, strict=False)):
            groups = [sorted(own["params"]) for own in notes["groups"]]
            if list(map(sorted, _names_in(optimizer, self._view))) != groups:
                raise ValueError(
                    f"its {notes['kind']} has other groups of parameters than this one"
                )
            for name, (_, large) in notes["states"].items():
                keys |= {f"optimizer.{number}.{name}.{key}": name for key in large}
        return keys

    def into(self, optimizers: list[Optimizer]) -> None:
        view, notes = self._view, self._notes
        is_plain = not (view.splits or any(map(shards.is_sharded, self._state.values())))
        if self._strangers and is_plain and not optimizers:
            found = self._reader.read([_MODEL + name for name in self._forms])
            tensors = {name: found[_MODEL + name] for name in self._forms}
            restore(view.model, Checkpoint(tensors, notes["layers"], notes["attention"], None))
            return
        if self._strangers:
            name = min(self._strangers)
            raise ValueError(
                f"only {'the model' if name in self._state else 'the checkpoint'} has {name!r}; "
                "the same layers must be sparse in both, with any layout"
            )
        layouts = self._layouts()
        keys = {_MODEL + name: name for name in self._forms if name not in self._indices}
        keys |= self._optimizer_keys(optimizers)
        found = self._reader.fill({key: self._room(key, name) for key, name in keys.items()})

        self._adopt(layouts)
        view = self._view = WholeView(view.model)
        for key, name in keys.items():
            if view.is_split(name):
                found[key] = view.part(name, shards.whole(found[key]))
        known = notes["objects"] | {
            name: found[key] for key, name in keys.items() if key.startswith(_MODEL)
        }
        names = {key: view.name_of(key) for key in view.model.state_dict()}
        view.model.load_state_dict(
            {key: known[n] for key, n in names.items() if n in known}, strict=False
        )
        for number, optimizer in enumerate(optimizers):
            self._load_optimizer(optimizer, number, found)

    def _adopt(self, layouts: dict[str, Layout]) -> None:
        resplit(self._view.splits, layouts, self._notes["owners"])
        for name, layout in layouts.items():
            layer = self._view.model.get_submodule(name)
            if isinstance(layer, SparseLayer) and layer.layout != layout:
                replicas.before_new_layout(layer)
                layer._adopt(layout, layer._new_values(layout))

    def _load_optimizer(self, optimizer: Optimizer, number: int, found: dict[str, Tensor]) -> None:
        notes, names = self._notes["optimizers"][number], _names_in(optimizer, self._view)
        places = {name: place for place, name in enumerate(name for own in names for name in own)}
        groups = [
            group | {"params": [places[name] for name in own]}
            for group, own in zip(notes["groups"], names, strict=True)
        ]
        states = {
            places[name]: small | {key: found[f"optimizer.{number}.{name}.{key}"] for key in large}
            for name, (small, large) in notes["states"].items()
            if small or large
        }
        optimizer.load_state_dict({"state": states, "param_groups": groups})
        tracking.stamp_states(optimizer)


def load_checkpoint(
    model: nn.Module, path: PathLike, *, optimizers: Iterable[Optimizer] = (), group: Any = None
) -> dict[str, Any] | None:
    """Load the last whole checkpoint in the folder `path`, or that very one. Returns its `extra`.

    If there is none yet, the result is None and nothing changes. Every rank calls this, and there
    may be another number of them than saved it. Layers take the stored layouts.
    """
    model, optimizers, ranks = unwrapped(model), as_optimizers(optimizers), Ranks.of(group)
    chosen = ranks.first(lambda: storage.last_whole(Path(path)))
    if chosen is None:
        return None
    reader = storage.Reader(chosen, ranks)
    try:
        loading = _Loading(reader, WholeView(model), ranks)
        loading.into(optimizers)
    except ValueError as error:
        is_named = os.fspath(chosen) in str(error)
        raise FormatError(f"cannot load {chosen}: " * (not is_named) + str(error)) from None
    return loading.extra
