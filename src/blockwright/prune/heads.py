"""Recognising a model's output heads."""

from torch import nn

from blockwright.interop import compat
from blockwright.nn import MixtureOfExperts
from blockwright.nn.recurrent import Recurrent

_HEAD_NAMES = {"classifier", "head", "heads", "lm_head", "pooler"}
_BODIES = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer, Recurrent, MixtureOfExperts)


def output_heads(model: nn.Module) -> set[nn.Module]:
    """The modules that belong to an output head, going by structure and by usual names."""
    heads: set[nn.Module] = set()
    for name, module in model.named_modules(remove_duplicate=False):
        if name.rpartition(".")[2] in _HEAD_NAMES:
            heads.update(module.modules())
        if _is_pretrained(module):
            heads.update(_pretrained_heads(module))
    if not _is_pretrained(model) and (last := _last_layer(model)) is not None:
        heads.add(last)
    return heads


def _is_pretrained(module: nn.Module) -> bool:
    """Whether this is a transformers model, without importing transformers."""
    return hasattr(type(module), "base_model_prefix")


def _pretrained_heads(model: nn.Module) -> set[nn.Module]:
    body = compat.children_of(model).get(str(model.base_model_prefix)) or model
    heads = set(model.modules()) - set(body.modules())
    output = model.get_output_embeddings()  # type: ignore[operator]
    return heads if output is None else heads | set(output.modules())


def _last_layer(model: nn.Module) -> nn.Module | None:
    """The last child with parameters, looking through `Sequential`s, unless it is the only one."""
    if isinstance(model, _BODIES) or hasattr(model, "out_proj"):
        return None
    layers = _weighted_children(model)
    return layers[-1] if len(layers) > 1 else None


def _weighted_children(module: nn.Module) -> list[nn.Module]:
    children = []
    for child in module.children():
        if isinstance(child, nn.Sequential):
            children += _weighted_children(child)
        elif next(child.parameters(), None) is not None:
            children.append(child)
    return children
