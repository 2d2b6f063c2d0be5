"""Training on a copy of a model in bfloat16, while AdamW updates the model itself in float32."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from blockwright.cpu.products import matmul
from blockwright.jit import target
from blockwright.nn.hf.attention import set_attention
from blockwright.prune.step_size import NoiseLimitedRate


def _has_amx() -> bool:
    return target.current().has("amx-bf16")


def fastest_float(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = bool(target.current().bfloat16_dot) or _has_amx()
    return torch.bfloat16 if has_bfloat16 else torch.float32


class _DirectLinear(torch.autograd.Function):
    """PyTorch's product compiles a kernel for each new shape, and batches of texts have many."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        y = matmul(x, weight.T)
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        return (
            matmul(gradient, weight) if needed[0] else None,
            matmul(gradient.T, x) if needed[1] else None,
            gradient.sum(0) if needed[2] else None,
        )


def _run_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    y: Tensor = _DirectLinear.apply(x.reshape(-1, x.shape[-1]), layer.weight, layer.bias)  # type: ignore[no-untyped-call]
    return y.view(*x.shape[:-1], -1)


def make_working_copy(model: nn.Module) -> nn.Module:
    """In its device's fastest type, and on a CPU with our products and, if it can be, attention."""
    working, device = copy.deepcopy(model), next(model.parameters()).device
    for parameter in working.parameters():  # and not buffers, such as rotary frequencies
        parameter.data = parameter.to(fastest_float(device))
    if device.type == "cpu":
        for layer in working.modules():
            if type(layer) is nn.Linear and not _has_amx():  # which only PyTorch's product uses
                vars(layer)["forward"] = partial(_run_linear, layer)
        with suppress(TypeError, ValueError):
            set_attention(working)
    return working


def freeze_tables(model: nn.Module) -> list[nn.Parameter]:
    """The other parameters. A step uses few of an embedding's rows, yet Adam would update all."""
    tables = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Embedding)}
    for parameter in model.parameters():
        parameter.requires_grad_(id(parameter) not in tables)
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def make_adamw(parameters: Sequence[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, 0.0, (0.9, 0.99), weight_decay=0.0, fused=True)


class MixedPrecisionAdamW:
    def __init__(self, model: nn.Module, working: nn.Module) -> None:
        masters = [parameter.detach() for parameter in freeze_tables(model)]
        self._pairs = list(zip(masters, freeze_tables(working), strict=True))
        self._optimizer = make_adamw(masters)
        self._rate = NoiseLimitedRate(self._optimizer)

    @torch.no_grad()
    def step(self, loss: float, pace: float) -> None:
        """By the working copy's gradients, which it clears. The arguments set the rate."""
        reached = [pair for pair in self._pairs if pair[1].grad is not None]
        for master, narrow in reached:
            master.grad = torch.empty_like(master) if master.grad is None else master.grad
            master.grad.copy_(narrow.grad)  # type: ignore[arg-type]
            narrow.grad = None
        self._rate.set(loss, pace)
        self._optimizer.step()
        for master, narrow in reached:
            narrow.copy_(master)
