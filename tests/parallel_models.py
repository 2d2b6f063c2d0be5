"""One small training job, in one process and under each parallel strategy."""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import blockwright as bw
from blockwright import distributed


def network(seed=0, dtype=torch.float32):
    """Thin, square and ragged blocks, and a dense layer."""
    torch.manual_seed(seed)

    def sparse(ins, outs, block, **options):
        layout = bw.patterns.random((outs, ins), block, 0.6, seed=seed)
        return bw.nn.Linear(ins, outs, layout, **options)

    layers = sparse(30, 100, (16, 1), activation="gelu"), sparse(100, 50, 8), nn.Linear(50, 4)
    return nn.Sequential(*layers).to(dtype)


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def by_layer(model):
    for layer in model[:2]:
        fully_shard(layer, mesh=mesh())
    fully_shard(model, mesh=mesh())


def parallel(model, strategy):
    if strategy == "split":
        model[0], model[1] = distributed.split_pair(model[0], model[1], mesh=mesh())
        model[2] = distributed.ColumnParallel(model[2], mesh())
    makers = {
        "ddp": distributed.DataParallel,
        "plain ddp": nn.parallel.DistributedDataParallel,
        "fsdp": distributed.ShardedDataParallel,
        "fsdp by layer": partial(distributed.ShardedDataParallel, wrap=by_layer),
    }
    return makers[strategy](model) if strategy in makers else model


def step(model, optimizer, number, strategy, *, clip=None):
    """The loss on the whole batch, of which a data-parallel rank sees its share."""
    generator, dtype = torch.Generator().manual_seed(number), next(model.parameters()).dtype
    x, y = (torch.randn(24, size, generator=generator).to(dtype) for size in (30, 4))
    is_shared = strategy not in ("alone", "split")
    if is_shared:
        x, y = (batch[dist.get_rank() :: dist.get_world_size()] for batch in (x, y))
    optimizer.zero_grad()
    loss = (model(x) - y).square().mean()
    loss.backward()
    optimizer.step() if clip is None else bw.optim.clipped_step(optimizer, clip)
    if is_shared:
        dist.all_reduce(loss := loss.detach() / dist.get_world_size())
    return loss.item()


def assert_same_state(model, wanted, tolerance=2e-5):
    state = distributed.full_state_dict(model)
    wanted = wanted.state_dict() if isinstance(wanted, nn.Module) else wanted
    torch.testing.assert_close(state, dict(wanted), rtol=0, atol=tolerance, check_dtype=False)
