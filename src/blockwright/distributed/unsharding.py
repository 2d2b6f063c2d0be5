"""Taking FSDP2 off a model and putting it on again, while each rank keeps only its own shards.

PyTorch has no call for this, and refuses to shard a module twice. So this removes what
`fully_shard` added, and is the one place that knows what that is.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule

from blockwright.interop import shards

_ATTRIBUTES = "__composable_api_", "_is_fsdp_managed_module", "_fsdp_use_orig_params"


def _is_fsdps(hook: Any) -> bool:
    function = getattr(hook, "hook", hook)  # load_state_dict's hooks come wrapped
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.fsdp")


def show_shards(model: nn.Module) -> None:
    """After a pass without gradients FSDP keeps gathered copies, and would use them again."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def take_off(model: nn.Module) -> None:
    show_shards(model)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            _module_state_mapping.pop(module, None)
            module.__class__ = type(module).__bases__[-1]
        attributes = vars(module)
        for name in list(attributes):
            if name.startswith(_ATTRIBUTES):
                del attributes[name]
            elif name.endswith("_hooks") and isinstance(hooks := attributes[name], dict):
                for key in [key for key, hook in hooks.items() if _is_fsdps(hook)]:
                    del hooks[key]
                    module._forward_pre_hooks_with_kwargs.pop(key, None)


def put_on(model: nn.Module, shard: Callable[[nn.Module], object]) -> None:
    """It shards empty stand-ins, which then give way to the parameters that optimisers hold."""
    places = [
        (module._parameters, name, own)
        for module in model.modules()
        for name, own in module._parameters.items()
        if own is not None and shards.is_sharded(own)
    ]
    stand_ins = {
        own: nn.Parameter(torch.empty(own.shape, dtype=own.dtype, device="meta"), own.requires_grad)
        for *_, own in places
    }
    try:
        for parameters, name, own in places:
            parameters[name] = stand_ins[own]
        shard(model)
    finally:
        for parameters, name, own in places:
            parameters[name] = own
    # This is how FSDP is told that parameters were assigned.
    model.load_state_dict({}, strict=False)
