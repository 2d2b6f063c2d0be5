"""The experts of transformers' mixtures, on our grouped products."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from blockwright.core.extras import require
from blockwright.interop import compat
from blockwright.nn.stacked import StackedLinear
from blockwright.ops.grouped.operators import GroupedWeight
from blockwright.ops.grouped.routing import ExpertLayer, run_experts

Model = TypeVar("Model", bound=nn.Module)

_MARKS = {"config", "has_gate", "has_bias", "is_transposed", "is_concatenated"}


def is_dense_experts(module: nn.Module) -> bool:
    """Whether it follows transformers' experts interface."""
    return vars(module).keys() >= _MARKS


def dense_layers(experts: Any) -> list[tuple[Tensor, Tensor | None]]:
    """The weight, [experts, out, in], and the bias of its first layer and of its second."""
    layers = []
    for name in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj"):
        weight, bias = getattr(experts, name), getattr(experts, f"{name}_bias", None)
        layers.append((weight.mT if experts.is_transposed else weight, bias))
    return layers


def find_replacement_obstacle(experts: Any) -> str | None:
    """Why `bw.nn.Experts` would compute something else."""
    if vars(experts).get("has_post_expert_norm"):
        return "has a norm after each expert"
    if not hasattr(experts, "act_fn") or (experts.has_gate and not compat.has_usual_gate(experts)):
        return "has its own gating function"
    return None


def _run_dense(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if vars(experts).get("has_post_expert_norm"):
        raise ValueError(f"{type(experts).__name__} has a norm after each expert, which ours lack")
    up, down = (
        ExpertLayer(GroupedWeight(weight, None, None, weight.shape), bias, weight.shape[1])
        for weight, bias in dense_layers(experts)
    )
    activate = partial(compat.apply_gate, experts) if experts.has_gate else experts.act_fn
    y = run_experts(hidden_states, top_k_index, top_k_weights, (up, down), activate)
    return y.to(hidden_states.dtype)


def _register() -> None:
    interface = require("transformers.integrations.moe", extra="hf", purpose="set_experts")
    interface.ExpertsInterface.register(compat.IMPLEMENTATION, _run_dense)


def set_experts(model: Model) -> Model:
    """Have a transformers mixture of experts run on our grouped products, for training too.

    The weights stay as they are. This registers the experts implementation `"blockwright"`, and
    selects it, so `model.set_experts_implementation("auto")` goes back. Experts that `bw.sparsify`
    has pruned use those products already.

    Args:
        model: A model with transformers' experts interface, such as Mixtral, Qwen3-MoE or OLMoE.

    Returns:
        `model` itself.

    Raises:
        ValueError: It has no such experts.
    """
    found: list[Any] = [module for module in model.modules() if is_dense_experts(module)]
    if not (found or any(isinstance(module, StackedLinear) for module in model.modules())):
        raise ValueError(f"{type(model).__name__} has no experts with transformers' interface")
    _register()
    for experts in found:
        compat.swap_experts_implementation(experts.config, compat.IMPLEMENTATION)
    return model


@contextmanager
def on_grouped_products(model: nn.Module) -> Iterator[None]:
    """`set_experts` within the block, if the model has any."""
    found: list[Any] = [module for module in model.modules() if is_dense_experts(module)]
    configs = {id(experts.config): experts.config for experts in found}.values()
    if configs:
        _register()
    before = [
        compat.swap_experts_implementation(config, compat.IMPLEMENTATION) for config in configs
    ]
    try:
        yield
    finally:
        for config, name in zip(configs, before, strict=True):
            compat.swap_experts_implementation(config, name)
