"""Deciding which layers to prune, and why the others stay as they are."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import nn

from blockwright.nn import Experts, MultiheadAttention
from blockwright.nn.conv import sparse_class_of
from blockwright.nn.hf.experts import is_dense_experts
from blockwright.prune.editing import ModelEditor
from blockwright.prune.heads import output_heads
from blockwright.prune.layers import find_layers, find_obstacle, find_routers, tied_layers

_MIN_CHANNELS = 8  # with fewer, such as an image's colours, losing one loses too much

Patterns = str | Iterable[str] | None


@dataclass
class LayerSelection:
    chosen: dict[str, nn.Module]
    skipped: dict[nn.Module, str]
    """The reason for each layer that is not chosen."""
    split_attention: list[nn.Module]
    """Attention modules that were replaced by ones whose projections are linear layers."""
    experts: dict[str, nn.Module] = field(default_factory=dict)
    """The chosen modules that hold a mixture's experts: transformers', or dense ones of ours."""

    def skip_experts(self, reason: str) -> None:
        for module in self.experts.values():
            layers = (module.up, module.down) if isinstance(module, Experts) else (module,)
            self.skipped |= dict.fromkeys(layers, reason)
        self.experts = {}


def select_layers(
    model: nn.Module, editor: ModelEditor, include: Patterns, exclude: Patterns, convolutions: bool
) -> LayerSelection:
    """Choose the layers of `model`, after splitting each attention module into linear layers."""
    includes, excludes = _as_patterns(include, "include"), _as_patterns(exclude, "exclude")
    if include is not None and not includes:
        raise ValueError("include is empty; give at least one pattern, or None for every layer")
    tied = tied_layers(model)
    split_attention = []
    for layer in find_layers(model):
        if isinstance(layer, nn.MultiheadAttention) and find_obstacle(layer) is None:
            is_tied = not tied.isdisjoint(layer.modules())
            split_attention.append(editor.replace(layer, MultiheadAttention.from_dense(layer)))
            if is_tied:
                tied.update(split_attention[-1].modules())

    layers = find_layers(model)
    included = match_layers(layers, includes, "include")
    excluded = match_layers(layers, excludes, "exclude")
    heads = output_heads(model)
    selection = LayerSelection({}, {}, split_attention)
    owners, routers = _find_dense_stacks(model), find_routers(model)
    for layer, names in layers.items():
        if layer not in owners and (reason := find_obstacle(layer)):
            selection.skipped[layer] = reason
        elif sparse_class_of(layer) and not convolutions:
            selection.skipped[layer] = "convolution"
        elif layer in excluded:
            selection.skipped[layer] = "excluded"
        elif includes and layer not in included:
            selection.skipped[layer] = "not included"
        elif not includes and layer in tied:
            selection.skipped[layer] = "tied weights"
        elif not includes and vars(layer).get("in_channels", _MIN_CHANNELS) < _MIN_CHANNELS:
            selection.skipped[layer] = "few input channels"
        elif not includes and layer in routers:
            selection.skipped[layer] = "router"
        elif layer in owners:
            selection.experts[names[0].rpartition(".")[0]] = owners[layer]
        elif is_dense_experts(layer):
            selection.experts[names[0]] = layer
        elif not includes and layer in heads:
            selection.skipped[layer] = "output head"
        else:
            selection.chosen[names[0]] = layer
    # An expert's two layers are pruned together, or not at all.
    left = {owners[layer] for layer in selection.skipped if layer in owners}
    for layer, owner in owners.items():
        if owner in left:
            selection.skipped.setdefault(layer, "the experts' other layer is not chosen")
    selection.experts = {name: one for name, one in selection.experts.items() if one not in left}
    return selection


def _find_dense_stacks(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """The layers of our `Experts` that have all their blocks, each with its holder."""
    return {
        layer: module
        for module in model.modules()
        if isinstance(module, Experts)
        and module.up.layout.density == module.down.layout.density == 1
        for layer in (module.up, module.down)
    }


def _as_patterns(patterns: Patterns, argument: str) -> list[str]:
    if patterns is None:
        return []
    listed = [patterns] if isinstance(patterns, str) else patterns
    if isinstance(listed, Iterable) and not isinstance(listed, bytes):
        listed = list(listed)
        if all(isinstance(pattern, str) for pattern in listed):
            return listed
    raise TypeError(f"{argument} must be a name pattern or a list of them, got {patterns!r}")


def match_layers(
    layers: dict[nn.Module, list[str]], patterns: Patterns, argument: str
) -> set[nn.Module]:
    """The layers that match a pattern themselves, or lie inside a module that does."""
    matched = set()
    for pattern in _as_patterns(patterns, argument):
        matches = {
            layer
            for layer, names in layers.items()
            for name in names
            if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        }
        if not matches:
            known = [name for names in layers.values() for name in names]
            nearest = difflib.get_close_matches(pattern, known, n=3, cutoff=0)
            raise ValueError(
                f"{argument} pattern {pattern!r} matches no linear layer or convolution; patterns "
                f"match whole names, with * for any text, and the nearest names are {nearest}"
            )
        matched |= matches
    return matched
