"""Loading a checkpoint into whatever part of the model this rank has."""

import os
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from blockwright.core.errors import FormatError
from blockwright.core.files import PathLike
from blockwright.distributed import storage
from blockwright.distributed.saving import (
    FORMAT_VERSION,
    MODEL_PREFIX,
    even_shards_template,
    group_names,
)
from blockwright.distributed.state import WholeModelView, unwrap_model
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

_SIZED_BY_LAYOUT = "values", *INDEX_NAMES


class _CheckpointLoader:
    """Everything is checked and read before anything changes.

    A key is a tensor's name in the checkpoint, and a name is its parameter's in the whole model.
    """

    def __init__(self, reader: storage.CheckpointReader, model: nn.Module, ranks: Ranks) -> None:
        self._reader, self._view = reader, WholeModelView(model)
        self._state = self._view.state()
        if "notes" not in reader.stored:
            raise ValueError("blockwright.distributed.save_checkpoint did not write it")
        keys = [key for key in reader.stored if key.startswith(MODEL_PREFIX)]
        self._stored = {key.removeprefix(MODEL_PREFIX): reader.stored[key] for key in keys}
        extra_keys = {"extra.0", f"extra.{ranks.rank}"} & reader.stored.keys()
        index_keys = [key for key in keys if key.endswith(INDEX_NAMES)]
        tensors = reader.read(["notes", *extra_keys, *index_keys])
        self._indices = {key.removeprefix(MODEL_PREFIX): tensors[key] for key in index_keys}
        self._notes = notes = storage.deserialize(tensors["notes"])
        if notes["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"it has format version {notes['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}; a newer Blockwright may read it"
            )
        rank = ranks.rank if notes["ranks"] == ranks.size else 0
        extra = tensors.get(f"extra.{rank}", tensors["extra.0"])
        self.extra: dict[str, Any] = storage.deserialize(extra)

    def _read_layouts(self) -> dict[str, Layout]:
        layouts, view = {}, self._view
        for name in self._notes["layers"]:
            layer: Any = view.model.get_submodule(name)
            shape = (layer.out_features, layer.in_features) if name in view.splits else layer._shape
            prefix, taps = f"{name}." if name else "", getattr(layer, "_taps", 1)
            try:
                layouts[name] = stored_layout(self._stored | self._indices, prefix, shape, taps)
            except ValueError as error:
                raise ValueError(f"layer {name!r}: {error}") from None
            if name in view.splits and layer._width % layouts[name].block[layer._axis]:
                raise ValueError(
                    f"layer {name!r} was split for another block shape than {layouts[name].block}"
                )
        return layouts

    def _check_shapes(self) -> None:
        for name, stored in self._stored.items():
            if name.rpartition(".")[0] in self._notes["layers"] and name.endswith(_SIZED_BY_LAYOUT):
                continue
            if stored.shape != (wanted := self._view.whole_shape(name, self._state[name])):
                raise ValueError(
                    f"{name!r} has shape {tuple(stored.shape)}, but the model needs {wanted}"
                )

    def _allocate(self, key: str, name: str) -> Tensor:
        """A tensor to read `key` into. It is only a shard, if the parameter is sharded or split."""
        stored, like = self._reader.stored[key], self._state[name]
        if self._view.is_split(name):
            like = even_shards_template(self._view, name, like)
        has_same_rows = stored.shape[:1] == self._stored[name].shape[:1]
        if shards.is_sharded(like) and has_same_rows and not key.endswith(MATRIX_STATE):
            return shards.zeros_like(like, stored.shape, stored.dtype)
        return torch.empty_like(stored, device="cpu")

    def _optimizer_keys(self, optimizers: list[Optimizer]) -> dict[str, str]:
        """The key of each of their stored tensors, with the name of its parameter."""
        stored, keys = self._notes["optimizers"], dict[str, str]()
        saved_types = [notes["kind"] for notes in stored]
        given_types = [type(optimizer).__name__ for optimizer in optimizers]
        if optimizers and saved_types != given_types:
            raise ValueError(f"it holds the optimisers {saved_types}, but {given_types} were given")
        for number, (optimizer, notes) in enumerate(zip(optimizers, stored, strict=False)):
            groups = [sorted(group["params"]) for group in notes["groups"]]
            if list(map(sorted, group_names(optimizer, self._view))) != groups:
                raise ValueError(
                    f"its {notes['kind']} has other groups of parameters than this one"
                )
            for name, (_, large) in notes["states"].items():
                keys |= {f"optimizer.{number}.{name}.{key}": name for key in large}
        return keys

    def load(self, optimizers: list[Optimizer]) -> None:
        view, notes = self._view, self._notes
        if unmatched := {*self._stored, *notes["objects"]} ^ self._state.keys():
            if optimizers or view.splits or any(map(shards.is_sharded, self._state.values())):
                name = min(unmatched)
                raise ValueError(
                    f"only {'the model' if name in self._state else 'the checkpoint'} has "
                    f"{name!r}; the same layers must be sparse in both, with any layout"
                )
            # A plain model can have its layers replaced, as by `bw.load`.
            tensors = self._reader.read([MODEL_PREFIX + name for name in self._stored])
            state = {name: tensors[MODEL_PREFIX + name] for name in self._stored}
            restore(view.model, Checkpoint(state, notes["layers"], notes["attention"], None))
            return
        layouts = self._read_layouts()
        self._check_shapes()
        model_keys = {MODEL_PREFIX + n: n for n in self._stored if n not in self._indices}
        keys = model_keys | self._optimizer_keys(optimizers)
        tensors = self._reader.fill({key: self._allocate(key, name) for key, name in keys.items()})

        self._switch_layouts(layouts)
        view = self._view = WholeModelView(view.model)
        for key, name in keys.items():
            if view.is_split(name):
                tensors[key] = view.select_part(name, shards.gather_whole(tensors[key]))
        state = notes["objects"] | {name: tensors[key] for key, name in model_keys.items()}
        names = {local: view.whole_name(local) for local in view.model.state_dict()}
        local_state = {local: state[name] for local, name in names.items() if name in state}
        view.model.load_state_dict(local_state, strict=False)
        for number, optimizer in enumerate(optimizers):
            self._load_optimizer(optimizer, number, tensors)

    def _switch_layouts(self, layouts: dict[str, Layout]) -> None:
        resplit(self._view.splits, layouts, self._notes["owners"])
        for name, layout in layouts.items():
            layer = self._view.model.get_submodule(name)
            if isinstance(layer, SparseLayer) and layer.layout != layout:
                replicas.before_new_layout(layer)
                layer._switch_layout(layout)

    def _load_optimizer(self, optimizer: Optimizer, number: int, read: dict[str, Tensor]) -> None:
        notes, names = self._notes["optimizers"][number], group_names(optimizer, self._view)
        indices = {name: index for index, name in enumerate(chain.from_iterable(names))}
        groups = [
            group | {"params": [indices[name] for name in members]}
            for group, members in zip(notes["groups"], names, strict=True)
        ]
        states = {
            indices[name]: small | {key: read[f"optimizer.{number}.{name}.{key}"] for key in large}
            for name, (small, large) in notes["states"].items()
            if small or large
        }
        optimizer.load_state_dict({"state": states, "param_groups": groups})
        tracking.stamp_states(optimizer)


def load_checkpoint(
    model: nn.Module, path: PathLike, *, optimizers: Iterable[Optimizer] = (), group: Any = None
) -> dict[str, Any] | None:
    """Load the latest complete checkpoint that `save_checkpoint` wrote. Every rank calls this.

    The number of ranks and the wrapper may differ from those that saved it. The same layers must be
    sparse, and they take the stored layouts. Without optimisers, a dense model that is neither
    sharded nor split will do too, which is the way to `bw.save` and `bw.export`.

    The metadata of `torch.distributed.checkpoint` is a pickle, so **load only your own files**.

    Args:
        model: The model to load into, which may be wrapped, sharded or split.
        path: The folder that was given to `save_checkpoint`, or one checkpoint inside it.
        optimizers: Either none, or optimisers of the saved classes, in the same order and with the
            same groups of parameters.
        group: The process group. The default is all ranks.

    Returns:
        The `extra` that this rank saved, or at another world size, the first rank's. If there is no
        checkpoint yet, the result is None and nothing changes.

    Raises:
        FormatError: The checkpoint is damaged, foreign or of a newer format; `path` names one that
            was never finished; or it does not fit the model or the optimisers. Nothing has then
            changed.
        TypeError: An argument has the wrong type.
    """
    model, optimizers, ranks = unwrap_model(model), as_optimizers(optimizers), Ranks.of(group)
    folder = ranks.on_first(lambda: storage.find_latest(Path(path)))
    if folder is None:
        return None
    reader = storage.CheckpointReader(folder, ranks)
    try:
        loader = _CheckpointLoader(reader, model, ranks)
        loader.load(optimizers)
    except ValueError as error:
        is_named = os.fspath(folder) in str(error)
        raise FormatError(f"cannot load {folder}: " * (not is_named) + str(error)) from None
    return loader.extra
