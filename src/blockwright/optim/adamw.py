"""AdamW that can freeze blocks, and give each its own learning rate."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from blockwright.core.arguments import as_number
from blockwright.cpu.fused import adamw
from blockwright.cpu.fused.adamw import StepSettings, TensorEntry
from blockwright.interop import shards
from blockwright.ops import machine
from blockwright.ops.checks import PLAIN_TYPES, SCALARS
from blockwright.ops.on_cpu import address, real_type
from blockwright.optim.base import BlockOptimizer, Closure, Group, PerBlock, loss_of

_MOMENTS = "exp_avg", "exp_avg_sq"

Operands = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]
"""Values, their gradient and moments, and any scales, in which NaN means frozen."""


class AdamW(BlockOptimizer):
    """`torch.optim.AdamW`, in one kernel on a CPU.

    `clip_sigmas` clamps the gradient to that many roots of its second moment before it enters the
    first. Moments are float32 or wider, or with `narrow_moments`, bfloat16.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        clip_sigmas: float | None = None,
        narrow_moments: bool = False,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(
            params, settings | {"clip_sigmas": clip_sigmas, "narrow_moments": narrow_moments}
        )

    def add_param_group(self, param_group: Group) -> None:
        own = self.defaults | param_group
        for name in ("lr", "eps", "weight_decay"):
            as_number(own[name], name)
        if len([as_number(beta, "each of betas", below=1) for beta in own["betas"]]) != 2:
            raise ValueError(f"betas must be two numbers, got {own['betas']}")
        if own["clip_sigmas"] is not None and not as_number(own["clip_sigmas"], "clip_sigmas"):
            raise ValueError("clip_sigmas must be above 0, or None")
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(
        self, closure: Closure = None, *, gates: PerBlock = None, rates: PerBlock = None
    ) -> Any:
        """A block whose gate is zero keeps its values and moments. `rates` multiply `lr`."""
        if any(own.get("amsgrad") or own.get("maximize") for own in self.param_groups):
            raise ValueError("this AdamW has no amsgrad and no maximize; use PyTorch's")
        loss, scales = loss_of(closure), self._scales(gates, rates)
        fused: dict[Any, list[Operands]] = defaultdict(list)
        others, groups = [], {id(group): group for group in self.param_groups}
        found = [(*own, self._state_of(*own[:2])) for own in self._with_gradients()]
        for group, values, grad, state in found:
            step = state["step"] = int(state["step"]) + 1
            mean, scale = state["exp_avg"], scales.get(values) if scales else None
            operands = values, grad, mean, state["exp_avg_sq"], scale
            if type(values) not in PLAIN_TYPES and shards.is_sharded(values):
                operands = *map(shards.local, operands[:4]), scale  # type: ignore[assignment]
            if _can_fuse(*operands):
                fused[id(group), step, values.dtype, mean.dtype].append(operands)
            else:
                others.append((_numbers(group, step), step, operands))
        for (key, step, *_), batch in fused.items():
            _step_fused(_numbers(groups[key], step), step, batch)
        for arguments in others:
            _step_composed(*arguments)
        return loss

    def _scales(self, gates: PerBlock, rates: PerBlock) -> dict[Tensor, Tensor]:
        scales = {
            values: own.to(real_type(values.dtype))
            for values, own in self._by_parameter(rates, "rates").items()
        }
        for values, gate in self._by_parameter(gates, "gates").items():
            given = scales.get(values, torch.ones_like(gate, dtype=real_type(values.dtype)))
            scales[values] = given.masked_fill(gate == 0, math.nan)
        return scales

    def _state_of(self, group: Group, values: Tensor) -> dict[str, Any]:
        """With moments that are stored as the values are, whatever was loaded."""
        state: dict[str, Any] = self.state[values]
        dtype = torch.bfloat16 if group.get("narrow_moments") else real_type(values.dtype)
        if not state:
            state.update({name: torch.zeros_like(values, dtype=dtype) for name in _MOMENTS}, step=0)
        form = values.shape, values.stride(), values.device, dtype
        for name in _MOMENTS:
            own = state[name]
            if (own.shape, own.stride(), own.device, own.dtype) == form:
                continue
            if own.shape != values.shape:
                raise ValueError(
                    f"{name} has shape {tuple(own.shape)}, and its parameter {tuple(values.shape)}"
                )
            state[name] = torch.empty_like(values, dtype=dtype).copy_(own)
        return state


def _numbers(group: Group, step: int) -> StepSettings[float]:
    (beta1, beta2), rate = map(float, group["betas"]), float(group["lr"])
    return StepSettings(
        rate / (1 - beta1**step),
        rate * group["weight_decay"],
        *(beta1, beta2, 1 - beta1, 1 - beta2),
        (1 - beta2**step) ** -0.5,
        group["eps"],
        group.get("clip_sigmas") or 0.0,
    )


def _can_fuse(values: Tensor, grad: Tensor, mean: Tensor, _: Tensor, scales: Tensor | None) -> bool:
    return (
        values.is_cpu
        and type(values) in PLAIN_TYPES
        and type(grad) in PLAIN_TYPES
        and not (values.is_neg() or grad.is_neg() or torch.compiler.is_compiling())
        and grad.shape == values.shape
        and (values.dtype is not torch.float64 or mean.dtype is torch.float64)
        and (values.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense(values))
        and (scales is None or values.stride(0) * len(values) == values.numel())
    )


def _step_fused(numbers: StepSettings[float], step: int, batch: list[Operands]) -> None:
    entries: list[TensorEntry[int]] = []
    copies = []
    for values, grad, mean, square, scales in batch:
        if not (count := values.numel()):
            continue
        if grad.dtype is not values.dtype or grad.stride() != values.stride():
            copies.append(grad := torch.empty_like(values).copy_(grad))
        place, block = 0, adamw.PLAIN_BLOCK
        if scales is not None:
            copies.append(scales.contiguous())
            place, block = copies[-1].data_ptr(), count // len(values)
        arrays = [address(own, count) for own in (values, grad, mean, square)]
        entries.append(TensorEntry._make([*arrays, place, count, block]))
    code = adamw.AdamWStep(SCALARS[values.dtype], SCALARS[mean.dtype], numbers.sigmas > 0)
    adamw.run(code, machine.current(), entries, numbers, step)
    torch.autograd.graph.increment_version([own[0] for own in batch])


def _step_composed(numbers: StepSettings[float], step: int, operands: Operands) -> None:
    real, scales = real_type(operands[0].dtype), operands[4]
    values, grad, mean, square = (own.to(real) for own in operands[:4])
    square = square * numbers.beta2 + grad * grad * numbers.rest2
    root, scale = square.sqrt(), 1 if scales is None else scales
    if numbers.sigmas:
        grad = grad.clamp(-numbers.sigmas * root, numbers.sigmas * root)
    mean = mean * numbers.beta1 + grad * numbers.rest1
    change = mean * numbers.rate / (root * numbers.correction + numbers.eps)
    values = values - (values * numbers.decay + change) * scale
    if operands[2].dtype is torch.bfloat16:
        generator = torch.Generator(values.device).manual_seed(step)
        mean, square = (_stochastic(own.float(), generator) for own in (mean, square))
    for old, new in zip((operands[0], *operands[2:4]), (values, mean, square), strict=True):
        old.copy_(new if scales is None else torch.where(scales.isnan(), old, new))


def _stochastic(x: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.randint(2**16, x.shape, generator=generator, dtype=torch.int32, device=x.device)
    rounded = ((x.view(torch.int32) + noise) & -(2**16)).view(torch.float32)
    return torch.where(x.isnan(), x, rounded)
