"""AdamW that can freeze blocks, and scale each block's learning rate."""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from blockwright.core.arguments import as_number
from blockwright.cpu.fused import adamw
from blockwright.cpu.fused.adamw import StepSettings, TensorEntry
from blockwright.interop import compat, shards
from blockwright.interop.compat import PLAIN_TYPES
from blockwright.ops import machine
from blockwright.ops.checks import SCALARS
from blockwright.ops.on_cpu import accumulator_dtype, address
from blockwright.optim.base import BlockOptimizer, Closure, ParamGroup, PerBlock, run_closure

_MOMENTS = "exp_avg", "exp_avg_sq"

Operands = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]
"""Values, their gradient and moments, and any scales, in which NaN means frozen."""


class AdamW(BlockOptimizer):
    """AdamW that can freeze blocks, scale each block's learning rate, and keep 16-bit moments.

    With its extra options off, it gives the results of `torch.optim.AdamW`. It has no `amsgrad` and
    no `maximize`. On a CPU, a group's step is one kernel. On a GPU it is composed of PyTorch's
    operators, so prefer PyTorch's fused AdamW there unless you need these options.

    Args:
        params: Parameters or parameter groups, as for any PyTorch optimiser. They may be dense.
        lr: The learning rate.
        betas: The decay rates of the first and the second moment, each in [0, 1).
        eps: What is added to the root of the second moment before dividing by it.
        weight_decay: Each step multiplies the weights by `1 - lr * weight_decay`.
        clip_sigmas: If given, the gradient is clamped to this many times the root of the second
            moment before it enters the first. That root is not corrected for its start at zero,
            so the first steps are smaller.
        narrow_moments: Keep the moments in bfloat16, rounded stochastically so that small changes
            still add up. Otherwise they are float32 or wider, even for 16-bit weights.

    Raises:
        TypeError: A setting is not a number.
        ValueError: A setting is out of range.
    """

    _repeated: "_RepeatedStep | None" = None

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

    def add_param_group(self, param_group: ParamGroup) -> None:
        settings = self.defaults | param_group
        for name in ("lr", "eps", "weight_decay"):
            as_number(settings[name], name)
        if len([as_number(beta, "each of betas", below=1) for beta in settings["betas"]]) != 2:
            raise ValueError(f"betas must be two numbers, got {settings['betas']}")
        if (sigmas := settings["clip_sigmas"]) is not None and not as_number(sigmas, "clip_sigmas"):
            raise ValueError("clip_sigmas must be above 0, or None")
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(
        self, closure: Closure = None, *, gates: PerBlock = None, rates: PerBlock = None
    ) -> Any:
        """Update every parameter that has a gradient.

        Args:
            closure: A function that evaluates the model again and returns the loss.
            gates: A mapping from sparse layers, or their `values`, to one number for each block. A
                block whose gate is zero keeps its values and its moments. The count of steps goes
                on, so a block that opens late takes larger steps at first.
            rates: A mapping of the same form. Each block's learning rate is `lr` times its number.

        Returns:
            The result of `closure`, or None.

        Raises:
            TypeError: A gradient is a sparse tensor or is complex, or `gates` or `rates` is not a
                mapping.
            ValueError: A key is not a sparse layer of this optimiser, a tensor does not have one
                number for each block, or a group asks for `amsgrad` or `maximize`.
            RuntimeError: A layer's layout was changed without passing this optimiser along.
        """
        if any(group.get("amsgrad") or group.get("maximize") for group in self.param_groups):
            raise ValueError("this AdamW has no amsgrad and no maximize; use PyTorch's")
        loss, scales = run_closure(closure), self._scales(gates, rates)
        is_plain = not (scales or torch.compiler.is_compiling())
        if is_plain and self._repeated is not None and self._repeated.try_step(self):
            return loss
        fused: dict[Any, list[Operands]] = defaultdict(list)
        others, groups = [], {id(group): group for group in self.param_groups}
        pending = [(*triple, self._state_of(*triple[:2])) for triple in self._with_gradients()]
        for group, values, grad, state in pending:
            step = state["step"] = int(state["step"]) + 1
            mean, scale = state["exp_avg"], scales.get(values) if scales else None
            operands = values, grad, mean, state["exp_avg_sq"], scale
            if type(values) not in PLAIN_TYPES and shards.is_sharded(values):
                operands = *map(shards.local, operands[:4]), scale  # type: ignore[assignment]
            if _can_fuse(*operands):
                fused[id(group), step, values.dtype, mean.dtype].append(operands)
            else:
                others.append((_step_settings(group, step), step, operands))
        for (key, step, *_), batch in fused.items():
            _step_fused(_step_settings(groups[key], step), step, batch)
        for arguments in others:
            _step_composed(*arguments)
        if is_plain:
            self._repeated = None if others else _RepeatedStep.remember(self, fused)
        return loss

    def _scales(self, gates: PerBlock, rates: PerBlock) -> dict[Tensor, Tensor]:
        scales = {
            values: factors.to(accumulator_dtype(values.dtype))
            for values, factors in self._by_parameter(rates, "rates").items()
        }
        for values, gate in self._by_parameter(gates, "gates").items():
            factors = scales.get(
                values, torch.ones_like(gate, dtype=accumulator_dtype(values.dtype))
            )
            scales[values] = factors.masked_fill(gate == 0, math.nan)
        return scales

    def _state_of(self, group: ParamGroup, values: Tensor) -> dict[str, Any]:
        """The parameter's state, with moments in its strides and on its device."""
        state: dict[str, Any] = self.state[values]
        dtype = torch.bfloat16 if group.get("narrow_moments") else accumulator_dtype(values.dtype)
        if not state:
            state.update({name: torch.zeros_like(values, dtype=dtype) for name in _MOMENTS}, step=0)
        expected = values.shape, values.stride(), values.device, dtype
        for name in _MOMENTS:
            moment = state[name]
            if (moment.shape, moment.stride(), moment.device, moment.dtype) == expected:
                continue
            if moment.shape != values.shape:
                shape, needed = tuple(moment.shape), tuple(values.shape)
                raise ValueError(f"{name} has shape {shape}, and its parameter {needed}")
            state[name] = torch.empty_like(values, dtype=dtype).copy_(moment)
        return state


class _RepeatedStep:
    """A step like the last one, whose tensors are checked together and not one by one in Python."""

    def __init__(self, optimizer: AdamW) -> None:
        states, tensors, self._groups = self._gather(optimizer)
        self._guard, self._count = compat.guard_tensors(*tensors), len(states)
        self._bytes = np.array([tensor.nbytes for tensor in tensors])
        self._itemsizes = np.array([tensor.itemsize for tensor in tensors])
        self._sizes = [[0, values.numel(), adamw.PLAIN_BLOCK] for values in tensors[: len(states)]]

    @classmethod
    def remember(cls, optimizer: AdamW, batches: Mapping[Any, list[Operands]]) -> Self | None:
        """Each group must have been one kernel call, on its tensors as they are."""
        every = [operands for batch in batches.values() for operands in batch]
        is_in_place = all(
            values in optimizer.state
            and (grad.dtype, grad.stride()) == (values.dtype, values.stride())
            for values, grad, *_ in every
        )
        is_by_groups = len({key[0] for key in batches}) == len(batches)
        return (
            cls(optimizer) if compat.HAS_GUARDS and every and is_in_place and is_by_groups else None
        )

    @staticmethod
    def _gather(optimizer: AdamW) -> tuple[list[Any], list[Any], list[tuple[int, bool]]]:
        """The states; the values, gradients and moments; and each group's count and narrowness."""
        values, groups = list[Tensor](), []
        for group in optimizer.param_groups:
            values += (trained := [p for p in group["params"] if p.grad is not None])
            groups.append((len(trained), bool(group.get("narrow_moments"))))
        states = [optimizer.state.get(p) or {} for p in values]
        moments = [state.get(name) for name in _MOMENTS for state in states]
        return states, [*values, *(p.grad for p in values), *moments], groups

    def _are_stored(self, tensors: list[Tensor], addresses: np.ndarray) -> bool:
        offsets = np.array(list(map(Tensor.storage_offset, tensors))) * self._itemsizes
        stored = list(map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors)))
        return bool((offsets + self._bytes <= stored).all() and addresses.all())

    def try_step(self, optimizer: AdamW) -> bool:
        states, tensors, groups = self._gather(optimizer)
        if groups != self._groups or not self._guard(*tensors):
            return False
        addresses = np.array(list(map(Tensor.data_ptr, tensors)))
        edges, steps = (
            [0, *accumulate(count for count, _ in groups)],
            [state["step"] for state in states],
        )
        spans = [
            (group, *span)
            for group, span in zip(optimizer.param_groups, pairwise(edges), strict=True)
            if span[0] < span[1]
        ]
        if any(len(set(steps[first:end])) > 1 for _, first, end in spans) or not self._are_stored(
            tensors, addresses
        ):
            return False
        table = np.concatenate([addresses.reshape(4, -1).T, self._sizes], 1)
        for group, first, end in spans:
            settings = _step_settings(group, step := int(steps[first]) + 1)
            for state in states[first:end]:
                state["step"] = step
            dtypes = SCALARS[tensors[first].dtype], SCALARS[tensors[2 * self._count + first].dtype]
            kernel = adamw.AdamWStep(*dtypes, settings.sigmas > 0)
            adamw.run(kernel, machine.current(), table[first:end], settings, step)
        torch.autograd.graph.increment_version(tensors[: self._count])
        return True


def _step_settings(group: ParamGroup, step: int) -> StepSettings[float]:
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


def _step_fused(settings: StepSettings[float], step: int, batch: list[Operands]) -> None:
    entries: list[TensorEntry[int]] = []
    copies = []
    for values, grad, mean, square, scales in batch:
        if not (count := values.numel()):
            continue
        if grad.dtype is not values.dtype or grad.stride() != values.stride():
            copies.append(grad := torch.empty_like(values).copy_(grad))
        scales_address, block = 0, adamw.PLAIN_BLOCK
        if scales is not None:
            copies.append(scales.contiguous())
            scales_address, block = copies[-1].data_ptr(), count // len(values)
        arrays = [address(t, count) for t in (values, grad, mean, square)]
        entries.append(TensorEntry._make([*arrays, scales_address, count, block]))
    kernel = adamw.AdamWStep(SCALARS[values.dtype], SCALARS[mean.dtype], settings.sigmas > 0)
    adamw.run(kernel, machine.current(), entries, settings, step)
    torch.autograd.graph.increment_version([operands[0] for operands in batch])


def _step_composed(settings: StepSettings[float], step: int, operands: Operands) -> None:
    real, scales = accumulator_dtype(operands[0].dtype), operands[4]
    values, grad, mean, square = (t.to(real) for t in operands[:4])
    square = square * settings.beta2 + grad * grad * settings.rest2
    root, scale = square.sqrt(), 1 if scales is None else scales
    if settings.sigmas:
        grad = grad.clamp(-settings.sigmas * root, settings.sigmas * root)
    mean = mean * settings.beta1 + grad * settings.rest1
    change = mean * settings.rate / (root * settings.correction + settings.eps)
    values = values - (values * settings.decay + change) * scale
    if operands[2].dtype is torch.bfloat16:
        generator = torch.Generator(values.device).manual_seed(step)
        mean, square = (_round_stochastically(t.float(), generator) for t in (mean, square))
    for old, new in zip((operands[0], *operands[2:4]), (values, mean, square), strict=True):
        old.copy_(new if scales is None else torch.where(scales.isnan(), old, new))


def _round_stochastically(x: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.randint(2**16, x.shape, generator=generator, dtype=torch.int32, device=x.device)
    rounded = ((x.view(torch.int32) + noise) & -(2**16)).view(torch.float32)
    return torch.where(x.isnan(), x, rounded)
