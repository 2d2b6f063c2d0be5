"""The first call of attention in a process. This module loads nothing that the call would."""

import time

import torch

import blockwright as bw


def time_attention(shape: list[int], dtype: str, block: int) -> list[float]:
    """The seconds until the output, and until the gradients."""
    q, k, v = (torch.randn(shape, dtype=getattr(torch, dtype), requires_grad=True) for _ in "qkv")
    start = time.perf_counter()
    out = bw.attention(q, k, v, bw.masks.sliding_window(shape[2], 7 * block, block=block))
    forward = time.perf_counter() - start
    torch.autograd.grad(out, (q, k, v), out)
    return [forward, time.perf_counter() - start]
