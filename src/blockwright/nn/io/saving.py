"""Saving a model with its layouts, and loading it."""

import os
from pathlib import Path

import torch
from torch import Tensor, nn

from blockwright.core.errors import FormatError
from blockwright.core.files import PathLike
from blockwright.interop.compat import unwrap_compiled
from blockwright.interop.shards import is_sharded
from blockwright.nn.hooks import replicas
from blockwright.nn.io import architecture, checkpoint
from blockwright.nn.io.restoring import restore
from blockwright.nn.layer import SparseLayer
from blockwright.nn.multihead import MultiheadAttention
from blockwright.nn.narrowing import changed_sizes

# Not model.safetensors: transformers would load that, and fill the sparse layers at random.
FILE_IN_FOLDER = "blockwright.safetensors"


def save(model: nn.Module, path: PathLike) -> None:
    """Write a model's `state_dict` and its layouts to one safetensors file, for `bw.load`.

    The file also holds fused activations and ties between weights, and for an architecture that is
    built into transformers, its config. It holds no tokenizer, and no mask of `bw.set_attention`.
    It is written under a temporary name and then renamed, so an interrupted call leaves an old file
    whole.

    Args:
        model: Any module, sparse or dense. It may be wrapped by `torch.compile`.
        path: The file. If this is a folder, or ends with a slash, the file is
            `blockwright.safetensors` inside it, and the folder is made if need be.

    Raises:
        TypeError: `model` is not a module, its state holds something other than dense tensors, or
            its config holds something other than JSON data.
        ValueError: A tensor is on the meta device, or this rank has only a part of the model. For
            the latter, see `bw.distributed.save_checkpoint`.
        OSError: The file cannot be written.
    """
    require_module(model)
    # torch.compile's wrapper would put its own name in front of every key.
    model = unwrap_compiled(model)
    tensors = model.state_dict(keep_vars=True)
    if any(map(is_sharded, tensors.values())) or any(map(replicas.is_part, model.modules())):
        raise ValueError(
            "this rank has only a part of the model; use blockwright.distributed.save_checkpoint, "
            "load that into the model in one process, and save it there"
        )
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            actual = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"only dense tensors can be saved, but {name!r} is a {actual}")
        if tensor.is_meta:
            raise ValueError(f"{name!r} is on the meta device, so it has no numbers to save")
    sizes = {name: row for name, module in model.named_modules() if (row := changed_sizes(module))}
    described = *describe_layers(model), architecture.describe(model), sizes
    contents = checkpoint.Checkpoint(tensors, *described)
    file = Path(path)
    if file.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        file.mkdir(parents=True, exist_ok=True)
        file /= FILE_IN_FOLDER
    checkpoint.write(contents, file)


def describe_layers(model: nn.Module) -> tuple[dict[str, str | None], list[str]]:
    """Each sparse layer's activation, and the names of our `MultiheadAttention`s."""
    modules = list(model.named_modules(remove_duplicate=False))
    return (
        {name: getattr(m, "activation", None) for name, m in modules if isinstance(m, SparseLayer)},
        [name for name, m in modules if isinstance(m, MultiheadAttention)],
    )


def load(path: PathLike, *, model: nn.Module | None = None) -> nn.Module:
    """Read a model that `bw.save` wrote. Code that a file names is never imported.

    Layouts, the numbers of heads and neurons, fused activations, weight normalisation and ties
    between weights come from the file. Make the optimiser afterwards, since a dense layer that
    becomes sparse or narrower has new parameters.

    Args:
        path: The file, or the folder that holds `blockwright.safetensors`.
        model: The model to load into, dense or sparse. It is changed in place: its layers become
            sparse where the file's are, and it keeps its device, dtype and mode. One that was built
            on the meta device gets the file's tensors, on the CPU. Without a model, the file must
            hold an architecture that is built into transformers. That is then rebuilt on the CPU,
            in eval mode and in the stored dtypes, which needs the `[hf]` extra.

    Returns:
        The model. It is the given one, unless that is itself a layer that had to be replaced.

    Raises:
        FormatError: The file is cut short, altered, foreign or of a newer format; it does not fit
            `model`; or it needs a `model` and there is none. A given model is then unchanged.
        FileNotFoundError: There is nothing at `path`.
        TypeError: `model` is not a module.
        ValueError: `model` has a buffer on the meta device that is not in its `state_dict`.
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
        inner = unwrap_compiled(model)
        restored = restore(inner, contents)
    except FormatError as error:
        raise FormatError(f"cannot load {file}: {error}") from error.__cause__
    return model if restored is inner else restored


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
