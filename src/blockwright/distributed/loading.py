"""Loading a checkpoint into whatever part of the model this rank has."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from blockwright.core.errors import FormatError
from blockwright.core.files import PathLike
from blockwright.distributed import storage
from blockwright.distributed.saving import FORMAT_VERSION, MODEL, even_shards, names_in
from blockwright.distributed.state import WholeView, dotted, unwrapped
from blockwright.distributed.tensor_parallel import resplit
from blockwright.interop import shards
from blockwright.interop.ranks import Ranks
from blockwright.layout import Layout
from blockwright.nn.hooks import replicas, tracking
from blockwright.nn.io.checkpoint import Checkpoint
from blockwright.nn.io.restoring import restore
from blockwright.nn.layer import SparseLayer
from blockwright.nn.layer_state import INDEX_NAMES, stored_layout
from blockwright.nn.relayout import MATRIX_STATE, as_optimizers


class _Loading:
    """Everything is checked and read before anything changes."""

    def __init__(self, reader: storage.Reader, view: WholeView, ranks: Ranks) -> None:
        self._reader, self._view, self._state = reader, view, view.state()
        if "notes" not in reader.forms:
            raise ValueError("blockwright.distributed.save_checkpoint did not write it")
        self._forms = {
            n.removeprefix(MODEL): own for n, own in reader.forms.items() if n.startswith(MODEL)
        }
        extras = [own for own in {"extra.0", f"extra.{ranks.rank}"} if own in reader.forms]
        indices = [MODEL + name for name in self._forms if name.endswith(INDEX_NAMES)]
        first = reader.read(["notes", *extras, *indices])
        self._indices = {name.removeprefix(MODEL): first[name] for name in indices}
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
            if name in view.splits and layer._width % layouts[name].block[layer._axis]:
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
            like = even_shards(self._view, name, like)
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
            if list(map(sorted, names_in(optimizer, self._view))) != groups:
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
            found = self._reader.read([MODEL + name for name in self._forms])
            tensors = {name: found[MODEL + name] for name in self._forms}
            restore(view.model, Checkpoint(tensors, notes["layers"], notes["attention"], None))
            return
        if self._strangers:
            name = min(self._strangers)
            raise ValueError(
                f"only {'the model' if name in self._state else 'the checkpoint'} has {name!r}; "
                "the same layers must be sparse in both, with any layout"
            )
        layouts = self._layouts()
        keys = {MODEL + name: name for name in self._forms if name not in self._indices}
        keys |= self._optimizer_keys(optimizers)
        found = self._reader.fill({key: self._room(key, name) for key, name in keys.items()})

        self._adopt(layouts)
        view = self._view = WholeView(view.model)
        for key, name in keys.items():
            if view.is_split(name):
                found[key] = view.part(name, shards.gather_whole(found[key]))
        known = notes["objects"] | {
            name: found[key] for key, name in keys.items() if key.startswith(MODEL)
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
                layer._switch_layout(layout)

    def _load_optimizer(self, optimizer: Optimizer, number: int, found: dict[str, Tensor]) -> None:
        notes, names = self._notes["optimizers"][number], names_in(optimizer, self._view)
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
