"""Putting a checkpoint into a model: all of it, or nothing."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from blockwright.core.errors import FormatError
from blockwright.layout import Layout
from blockwright.nn.conv import Convolution, check_kernel, sparse_class_of
from blockwright.nn.dense import dense_weight
from blockwright.nn.experts import Experts
from blockwright.nn.hf.experts import dense_layers, find_replacement_obstacle, is_dense_experts
from blockwright.nn.io.checkpoint import Checkpoint, tied_names
from blockwright.nn.layer import SparseLayer
from blockwright.nn.layer_state import stored_layout
from blockwright.nn.linear import Linear
from blockwright.nn.multihead import MultiheadAttention
from blockwright.nn.narrowing import inherit_sizes, narrow_linear, set_sizes
from blockwright.nn.stacked import StackedLinear, stacked_shape
from blockwright.ops.activations import check_activation


def restore(model: nn.Module, checkpoint: Checkpoint) -> nn.Module:
    """Make the model's layers sparse or narrower where the checkpoint's are, and load it."""
    with ExitStack() as undo:
        editor = _UndoableEditor(model, undo)
        for name in checkpoint.attention:
            _convert_attention(editor, name)
        for name, sizes in checkpoint.sizes.items():
            _narrow_module(editor, name, sizes)
        for name in checkpoint.layers:
            _convert_experts(editor, name)
            _convert_layer(editor, name, checkpoint)
        model = editor.model
        targets = model.state_dict(keep_vars=True)
        _check_fit(targets, checkpoint)
        _check_buffers_are_filled(model, targets)
        assign = any(target.is_meta for target in targets.values())
        if not assign:
            _check_ties(targets, checkpoint.tensors)
        undo.pop_all()
    model.load_state_dict(checkpoint.tensors, assign=assign)
    _restore_ties(model, checkpoint.tensors)
    return model


class _UndoableEditor:
    """Changes a model's structure, and has `undo` change it back."""

    def __init__(self, model: nn.Module, undo: ExitStack) -> None:
        self.model = model
        self._undo = undo
        # A module that stands in several places gets one replacement.
        self._replacements: dict[nn.Module, nn.Module] = {}

    def find(self, name: str) -> nn.Module:
        try:
            return self.model.get_submodule(name)
        except AttributeError:
            raise FormatError(f"it has a module {name!r}, which the model lacks") from None

    def replace(self, name: str, module: nn.Module) -> nn.Module:
        old = self.find(name)
        module = self._replacements.setdefault(old, module.train(old.training))
        inherit_sizes(old, module)
        if name:
            parent, _, child = name.rpartition(".")
            self.set(self.find(parent), child, module)
        else:
            self.model = module
        return module

    def set(self, owner: nn.Module, attribute: str, value: object) -> None:
        self._undo.callback(setattr, owner, attribute, getattr(owner, attribute))
        setattr(owner, attribute, value)

    def set_sizes(self, owner: nn.Module, sizes: dict[str, int]) -> None:
        self._undo.callback(setattr, owner, "__dict__", dict(vars(owner)))
        set_sizes(owner, sizes)


def _narrow_module(editor: _UndoableEditor, name: str, sizes: dict[str, int]) -> None:
    module = editor.find(name)
    for key, size in sizes.items():
        if type(own := getattr(module, key, None)) is not int or size > own:
            raise FormatError(f"its {name!r} has {key} {size}, but the model's has {own!r}")
    if all(getattr(module, key) == size for key, size in sizes.items()):
        return
    if isinstance(module, nn.Linear):
        shape = [sizes.get(key, getattr(module, key)) for key in ("out_features", "in_features")]
        weight = module.weight.new_empty(shape)
        bias = None if module.bias is None else module.bias.new_empty(shape[0])
        editor.replace(name, narrow_linear(module, weight, bias))
    elif isinstance(module, SparseLayer):
        raise FormatError(f"its {name!r} is narrower than the model's, which is already sparse")
    else:
        editor.set_sizes(module, sizes)


def _convert_attention(editor: _UndoableEditor, name: str) -> None:
    module = editor.find(name)
    if isinstance(module, nn.MultiheadAttention):
        editor.replace(name, MultiheadAttention.from_dense(module))
    elif not isinstance(module, MultiheadAttention):
        raise FormatError(
            f"its {name!r} is a MultiheadAttention, but the model's is a {type(module).__name__}"
        )


def _convert_experts(editor: _UndoableEditor, layer_name: str) -> None:
    """If the layer belongs to transformers' experts, make those ours, with no blocks yet."""
    name, _, leaf = layer_name.rpartition(".")
    dense: Any = editor.find(name)
    if leaf not in ("up", "down") or not is_dense_experts(dense):
        return
    if obstacle := find_replacement_obstacle(dense):
        raise FormatError(f"its {name!r} are sparse experts, but the model's {obstacle}")
    up, down = (_make_empty_stack(*layer, None) for layer in dense_layers(dense))
    editor.replace(name, Experts(up, down, dense.act_fn))


def _make_empty_stack(weight: Tensor, bias: Tensor | None, layout: Layout | None) -> StackedLinear:
    experts, outs, ins = weight.shape
    if layout is None:
        layout = Layout.from_indices([], [], (experts * outs, ins), 1)
    layer = StackedLinear(
        experts, ins, outs, layout, bias is not None, device="meta", dtype=weight.dtype
    )
    return layer.to_empty(device=weight.device).requires_grad_(weight.requires_grad)


def _convert_stack(editor: _UndoableEditor, name: str, checkpoint: Checkpoint) -> None:
    """How far each expert's outputs are rounded up depends on the stored block."""
    layer: Any = editor.find(name)
    prefix, sizes = f"{name}." * bool(name), (layer.experts, layer.out_features, layer.in_features)
    values = checkpoint.tensors.get(prefix + "values")
    height = values.shape[1] if values is not None and values.dim() == 3 else 1
    try:
        layout = stored_layout(checkpoint.tensors, prefix, stacked_shape(*sizes, max(height, 1)))
    except (ValueError, TypeError) as error:
        raise FormatError(f"in layer {name!r}, {error}") from None
    if layout.shape != layer.layout.shape:
        like = layer.values.new_empty(()).expand(sizes).requires_grad_(layer.values.requires_grad)
        layer = editor.replace(name, _make_empty_stack(like, layer.bias, layout))
    _match_gain(editor, layer, prefix + "gain" in checkpoint.tensors)


def _match_gain(editor: _UndoableEditor, layer: Any, is_stored: bool) -> None:
    if not is_stored:
        editor.set(layer, "gain", None)
    elif layer.gain is None:
        gain = layer.values.new_empty(layer.layout.shape[0])
        editor.set(layer, "gain", nn.Parameter(gain, layer.values.requires_grad))


def _convert_layer(editor: _UndoableEditor, name: str, checkpoint: Checkpoint) -> None:
    layer: Any = editor.find(name)
    if isinstance(layer, StackedLinear):
        _convert_stack(editor, name, checkpoint)
        return
    is_conv = isinstance(layer, Convolution) or sparse_class_of(layer) is not None
    weight = layer.weight if is_conv or isinstance(layer, Linear) else dense_weight(layer)
    if weight is None:
        raise FormatError(
            f"its {name!r} is a linear layer or a convolution, "
            f"but the model's is a {type(layer).__name__}"
        )
    outputs, inputs = (layer.out_channels, layer.in_channels) if is_conv else weight.shape
    shape = outputs, inputs
    prefix = f"{name}." if name else ""
    try:
        check_activation(checkpoint.layers[name])
        if is_conv:
            check_kernel(checkpoint.tensors, prefix, layer)
        if is_conv and checkpoint.layers[name]:
            raise ValueError("there is an activation, which the model's convolution cannot hold")
        layout = stored_layout(checkpoint.tensors, prefix, shape, math.prod(weight.shape[2:]))
    except (ValueError, TypeError) as error:
        raise FormatError(f"in layer {name!r}, {error}") from None

    if not isinstance(layer, SparseLayer):
        layer = editor.replace(name, _make_empty_layer(layer, weight, layout))
    if not is_conv:
        editor.set(layer, "activation", checkpoint.layers[name])
    _match_gain(editor, layer, prefix + "gain" in checkpoint.tensors)


def _make_empty_layer(dense: Any, weight: Tensor, layout: Layout) -> SparseLayer:
    (outputs, inputs), bias, conv = layout.shape, dense.bias, sparse_class_of(dense)
    layer: SparseLayer
    if conv:
        layer = conv._empty_like(dense, layout)
    else:
        layer = Linear(inputs, outputs, layout, bias=False, device="meta", dtype=weight.dtype)
    layer.to_empty(device=weight.device).requires_grad_(weight.requires_grad)
    if bias is not None:
        layer.bias = nn.Parameter(torch.empty_like(bias), bias.requires_grad)
    return layer


def _check_fit(targets: dict[str, Tensor], checkpoint: Checkpoint) -> None:
    stored = checkpoint.tensors
    if missing := targets.keys() - stored.keys():
        raise FormatError(f"it lacks {_summarize_names(missing)}, which the model needs")
    if extra := stored.keys() - targets.keys():
        raise FormatError(f"it holds {_summarize_names(extra)}, which the model has no place for")
    for name, target in targets.items():
        owner, _, leaf = name.rpartition(".")
        if owner in checkpoint.layers and leaf in ("values", "row_starts", "block_cols"):
            continue  # sized by the stored layout, which has been checked
        source = stored[name]
        if source.shape != target.shape:
            raise FormatError(
                f"its {name!r} has shape {tuple(source.shape)}, "
                f"but the model's has {tuple(target.shape)}"
            )
        if _dtype_family(source) != _dtype_family(target):
            raise FormatError(f"its {name!r} is {source.dtype}, but the model's is {target.dtype}")


def _dtype_family(tensor: Tensor) -> tuple[bool, bool]:
    return tensor.is_floating_point(), tensor.is_complex()


def _check_buffers_are_filled(model: nn.Module, targets: dict[str, Tensor]) -> None:
    for name, buffer in model.named_buffers():
        if buffer.is_meta and name not in targets:
            raise ValueError(
                f"the model's buffer {name!r} is on the meta device, and is not of those that are "
                "saved; build the model with real buffers"
            )


def _check_ties(targets: dict[str, Tensor], stored: dict[str, Tensor]) -> None:
    for name, first in tied_names(targets).items():
        if stored[name] is not stored[first] and not torch.equal(stored[name], stored[first]):
            raise FormatError(f"its {name!r} and {first!r} differ, but the model ties them")


def _restore_ties(model: nn.Module, stored: dict[str, Tensor]) -> None:
    groups: dict[int, Tensor] = {}
    for named in (model.named_parameters, model.named_buffers):
        for name, tensor in list(named(remove_duplicate=False)):
            first = groups.setdefault(id(stored[name]), tensor) if name in stored else tensor
            if first is not tensor:
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, first)


def _summarize_names(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{first!r} and {len(others)} more" if others else repr(first)
