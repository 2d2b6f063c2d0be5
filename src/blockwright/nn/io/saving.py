"""Saving a model with its layouts, and loading it."""

import os
from pathlib import Path

import torch
from torch import Tensor, nn

from blockwright.core.errors import FormatError
from blockwright.core.files import PathLike
from blockwright.interop.shards import is_sharded
from blockwright.nn.hooks import replicas
from blockwright.nn.io import architecture, checkpoint
from blockwright.nn.io.restoring import restore
from blockwright.nn.layer import SparseLayer
from blockwright.nn.multihead import MultiheadAttention

# Not model.safetensors: transformers would load that, and fill the sparse layers at random.
FILE_IN_FOLDER = "blockwright.safetensors"


def save(model: nn.Module, path: PathLike) -> None:
    """Write `model` to one safetensors file, atomically.

    If `path` is a folder, or ends with a slash, the file is `blockwright.safetensors` inside it.
    """
    require_module(model)
    # torch.compile's wrapper would put its own name in front of every key.
    model = getattr(model, "_orig_mod", model)
    tensors = model.state_dict(keep_vars=True)
    if any(map(is_sharded, tensors.values())) or any(map(replicas.is_part, model.modules())):
        raise ValueError(
            "this rank has only a part of the model; use blockwright.distributed.save_checkpoint, "
            "load that into the model in one process, and save it there"
        )
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            kind = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"only dense tensors can be saved, but {name!r} is a {kind}")
        if tensor.is_meta:
            raise ValueError(f"{name!r} is on the meta device, so it has no numbers to save")
    contents = checkpoint.Checkpoint(tensors, *structure_of(model), architecture.describe(model))
    file = Path(path)
    if file.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        file.mkdir(parents=True, exist_ok=True)
        file /= FILE_IN_FOLDER
    checkpoint.write(contents, file)


def structure_of(model: nn.Module) -> tuple[dict[str, str | None], list[str]]:
    """Each sparse layer's activation, and the names of our `MultiheadAttention`s."""
    modules = list(model.named_modules(remove_duplicate=False))
    return (
        {name: getattr(m, "activation", None) for name, m in modules if isinstance(m, SparseLayer)},
        [name for name, m in modules if isinstance(m, MultiheadAttention)],
    )


def load(path: PathLike, *, model: nn.Module | None = None) -> nn.Module:
    """Read a file, or a folder, that `save` wrote, and return the model.

    Without `model`, one of transformers' built-in architectures is rebuilt on the CPU, in eval
    mode. A given `model` is changed in place: its layers become sparse where the file's are, and
    it keeps its device and dtype. A damaged file, or one that does not fit, raises `FormatError`
    and changes nothing. Code that a file names is never imported.
    """
    if model is not None:
        require_module(model)
    file = Path(path)
    if file.is_dir():
        file /= FILE_IN_FOLDER
        if not file.exists():
            raise FormatError(
                f"cannot load {os.fspath(path)}: the folder has no {FILE_IN_FOLDER}, "
                "so blockwright.save did not write it"
            )
    try:
        if file.exists() and not file.is_file():
            raise FormatError("it is not a regular file")
        contents = checkpoint.read(file)
        if model is None:
            model = architecture.rebuild(contents.architecture)
        inner = getattr(model, "_orig_mod", model)
        restored = restore(inner, contents)
    except FormatError as error:
        raise FormatError(f"cannot load {file}: {error}") from error.__cause__
    return model if restored is inner else restored


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
