"""Taking FSDP2 off a model and putting it on again, while each rank keeps only its own shards.

PyTorch has no call for this, and refuses to shard a module twice. So this removes what
`fully_shard` added.
"""

from collections.abc import Callable

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from blockwright.interop import compat, shards


def reshard(model: nn.Module) -> None:
    """Drop the gathered copies that FSDP keeps after a pass without gradients, and would reuse."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def remove_fsdp(model: nn.Module) -> None:
    reshard(model)
    for module in model.modules():
        compat.remove_fsdp(module)


def reapply_fsdp(model: nn.Module, shard: Callable[[nn.Module], object]) -> None:
    """Shard empty placeholders, and then put back the parameters that optimisers hold."""
    sharded = [
        (module, name, parameter)
        for module in model.modules()
        for name, parameter in compat.parameters_of(module).items()
        if shards.is_sharded(parameter)
    ]
    placeholders = {
        p: nn.Parameter(torch.empty(p.shape, dtype=p.dtype, device="meta"), p.requires_grad)
        for *_, p in sharded
    }
    try:
        for module, name, parameter in sharded:
            compat.set_parameter(module, name, placeholders[parameter])
        shard(model)
    finally:
        for module, name, parameter in sharded:
            compat.set_parameter(module, name, parameter)
    # This is how FSDP is told that parameters were assigned.
    model.load_state_dict({}, strict=False)
