"""Dense attention's two passes together, as FlashAttention's benchmark times them."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from blockwright.bench import gpu_timing
from blockwright.bench.job import BenchmarkJob
from blockwright.bench.machine.accelerator import has_memory_for
from blockwright.bench.machine.cases import describe_attention
from blockwright.bench.results import Finding, skip_for_memory
from blockwright.bench.sampling import as_result, measure
from blockwright.layout import masks
from blockwright.ops.attention.fused import attention

_PLAIN_MATRICES = 5  # of scores, that the two passes hold at once


def _attend_plainly(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.softmax(q * q.shape[-1] ** -0.5 @ k.mT, -1) @ v


def _attend_by_flash(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v)


def _run_both_passes(attend: Callable[..., Tensor], *operands: Tensor) -> list[Tensor]:
    """The output and the gradients. The last operand is the output's gradient."""
    out = attend(*operands[:3])
    return [out, *torch.autograd.grad(out, operands[:3], operands[3])]


def _count_wrong(found: list[Tensor], operands: list[Tensor]) -> int:
    """On one head, against float64."""
    first = [operand[:1, :1].detach().double().requires_grad_() for operand in operands]
    share = 1e-4 if found[0].dtype == torch.float32 else 2e-2
    return sum(
        int((~((result[:1, :1] - wanted).abs() <= share * wanted.abs().max())).sum())
        for result, wanted in zip(found, _run_both_passes(_attend_plainly, *first), strict=True)
    )


def run(job: BenchmarkJob) -> Iterator[Finding]:
    device, timer = gpu_timing.select_device(job.device)
    is_cpu, batch = device.type == "cpu", job["batch"]
    dtype = torch.float32 if is_cpu else torch.float16
    for length, size in product(job["lengths"] or [1024 if is_cpu else 8192], job["head_dims"]):
        shape = batch, max(job["width"] // size, 1), length, size
        operands = [
            torch.randn(shape, device=device, dtype=dtype).requires_grad_() for _ in range(4)
        ]
        forms: dict[str, Any] = {"flash": _attend_by_flash, "plain": _attend_plainly}
        forms["ours"] = partial(attention, mask=masks.full(length, block=64 if is_cpu else 128))
        scores = batch * shape[1] * length**2
        if not has_memory_for(device, needed := _PLAIN_MATRICES * scores * dtype.itemsize):
            del forms["plain"]
            yield skip_for_memory("dense_attention/plain", needed, job.device)
        calls = {name: partial(_run_both_passes, form, *operands) for name, form in forms.items()}
        details = describe_attention(batch, length, size, causal=False) | {"device": job.device}
        flops = 3.5 * 4 * scores * size  # the backward pass counts as five products
        for name, seconds in measure(calls, rounds=job["rounds"], timer=timer).items():
            wrong = _count_wrong(calls[name](), operands)
            yield as_result(
                f"dense_attention/{name}/both", seconds, flops, "FLOP/s", wrong=wrong, **details
            )
