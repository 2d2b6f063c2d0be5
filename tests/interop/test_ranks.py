import sys

import pytest
import torch
import torch.distributed as dist

from blockwright.interop.ranks import Ranks


@pytest.mark.parametrize(
    ("backend", "accelerator", "device"),
    [
        (None, "cpu", "cpu"),
        (None, "cuda", "cuda"),
        ("gloo", "cuda", "cpu"),
        ("cuda:gloo", "cuda", "cuda"),
        ("cuda:gloo,cpu:gloo", "cuda", "cpu"),
    ],
)
def test_numbers_are_summed_on_a_device_that_the_group_serves(
    backend, accelerator, device, monkeypatch
):
    """The groups are real. gloo stands in for NCCL, and a copy for the move to a GPU."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setitem(dist.Backend.default_device_backend_map, "cuda", "gloo")
    with monkeypatch.context() as patch:
        patch.setattr(torch._C, "_get_accelerator", lambda: torch.device(accelerator))
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        if backend is None and accelerator != "cpu" and "cpu" in dist.get_backend_config():
            pytest.skip("this PyTorch lets its default group serve the CPU too")
        ranks, moves = Ranks.of(None), []
        ranks.size = 2
        monkeypatch.setattr(torch.Tensor, "to", lambda x, to: moves.append(to) or x.clone())
        monkeypatch.setattr(dist, "all_reduce", lambda x, group: x.mul_(2))
        assert (ranks.sums(1, 2), moves) == ([2, 4], [device])
    finally:
        dist.destroy_process_group()
