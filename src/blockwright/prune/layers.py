"""Finding a model's linear layers and convolutions, and telling which can safely be replaced."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from blockwright.interop import compat
from blockwright.nn.conv import sparse_class_of, weight_by_tap
from blockwright.nn.dense import dense_weight
from blockwright.nn.hf.experts import find_replacement_obstacle, is_dense_experts
from blockwright.nn.layer import SparseLayer

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_ATTENTION_PARAMETERS = {
    "in_proj_weight",
    "in_proj_bias",
    "q_proj_weight",
    "k_proj_weight",
    "v_proj_weight",
    "bias_k",
    "bias_v",
    "out_proj.weight",
    "out_proj.bias",
}
_EXPERTS_PARAMETERS = {
    f"{layer}_proj{part}" for layer in ("gate_up", "up", "down") for part in ("", "_bias")
}


def find_layers(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Every linear layer and convolution, dense or sparse, with all its names in `model`.

    An `nn.MultiheadAttention` counts as one layer: it never calls its `out_proj`. So do the experts
    of a transformers model.
    """
    layers: dict[nn.Module, list[str]] = defaultdict(list)
    inner: set[nn.Module] = set()
    for name, module in model.named_modules(remove_duplicate=False):
        is_layer = (
            isinstance(module, SparseLayer) or _dense_class(module) or is_dense_experts(module)
        )
        if is_layer and module not in inner:
            layers[module].append(name)
            if isinstance(module, nn.MultiheadAttention):
                inner.update(module.children())
    return dict(layers)


def _dense_class(module: nn.Module) -> type[nn.Module] | None:
    """The dense class that `module` belongs to. Reads no weight, which might be computed."""
    if conv := sparse_class_of(module):
        return conv._dense_class
    for cls in type(module).__mro__:
        is_conv1d = cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")
        if is_conv1d or cls in (nn.Linear, nn.MultiheadAttention):
            return cls
    return None


def weight_of(layer: nn.Module) -> Tensor:
    """The [out, in] weight of a dense layer. A convolution's inputs are its patches."""
    weight = weight_by_tap(layer).flatten(1) if sparse_class_of(layer) else dense_weight(layer)
    if weight is None:
        raise TypeError(f"expected an nn.Linear or a Conv1D, got {type(layer).__name__}")
    return weight


def taps_of(layer: nn.Module) -> int:
    """How many columns of `weight_of` each input has."""
    return math.prod(vars(layer)["kernel_size"]) if sparse_class_of(layer) else 1


def bias_of(layer: nn.Module) -> Tensor | None:
    return compat.parameters_of(layer).get("bias")


def input_of(args: Sequence[Tensor], kwargs: Mapping[str, Tensor]) -> Tensor:
    """The one argument of a dense layer's call, as a hook receives it."""
    return args[0] if args else next(iter(kwargs.values()))


def working_dtype(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


def find_obstacle(layer: nn.Module) -> str | None:
    """Why replacing `layer` would lose something or fail, or None if it would not."""
    dense_class = type(layer) if is_dense_experts(layer) else _dense_class(layer)
    if dense_class is None:
        return "already sparse"
    if any(map(parametrize.is_parametrized, layer.modules())):
        return "has a parametrization"
    if type(layer).forward is not dense_class.forward or "forward" in vars(layer):
        return "has its own forward"
    if sparse_class_of(layer):
        if vars(layer)["groups"] > 1:
            return "has groups"
        if compat.overrides_conv_forward(type(layer), dense_class):
            return "has its own forward"
    parameters = dict(layer.named_parameters())
    if any(nn.parameter.is_lazy(p) or p.is_meta for p in parameters.values()):
        return "has no weights yet"
    if any(map(compat.has_hooks, layer.modules())):
        return "has hooks"
    if any(map(compat.has_gradient_hooks, parameters.values())):
        return "has hooks"
    usual = _ATTENTION_PARAMETERS if dense_class is nn.MultiheadAttention else {"weight", "bias"}
    if is_dense_experts(layer):
        if obstacle := find_replacement_obstacle(layer):
            return obstacle
        usual = _EXPERTS_PARAMETERS
    if parameters.keys() - usual or next(layer.buffers(), None) is not None:
        return "holds other tensors than a weight and a bias"
    if "weight" in usual - parameters.keys():
        return "has a weight that is not a parameter"
    for parameter in parameters.values():
        if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
            return "has weights that are not plain tensors"
        if parameter.dtype not in _DTYPES:
            return f"has weights in {parameter.dtype}"
        if not parameter.numel():
            return "is empty"
    return None


def tied_layers(model: nn.Module) -> set[nn.Module]:
    """The modules that share a parameter, or a parameter's memory, with another module."""
    users: dict[Hashable, set[nn.Module]] = defaultdict(set)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
            address = parameter.data_ptr() if plain else 0
            users[(parameter.device, address) if address else id(parameter)].add(module)
    return {module for sharers in users.values() if len(sharers) > 1 for module in sharers}


def find_routers(model: nn.Module) -> set[nn.Module]:
    """The modules that choose among experts, going by their usual names."""
    families = (compat.children_of(module) for module in model.modules())
    return {
        module
        for children in families
        if "experts" in children
        for name in children.keys() & {"router", "gate"}
        for module in children[name].modules()
    }
