"""A layer that rounds, keeps its formats' ranges on the data, and counts what they lose."""

import math
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from blockwright.core.arguments import as_int, as_number
from blockwright.quant.formats import MOST_EXPONENT, Format
from blockwright.quant.rounding import Rounder, check_formats, rounded, straight_through


class Statistics(NamedTuple):
    """Of the values that one pass has seen, before rounding. Sizes leave out what is not finite."""

    values: int
    saturated: float
    """The share that lay beyond the largest number."""
    underflowed: float
    """The share that were not zero, and became zero."""
    not_finite: float
    largest: float
    mean: float
    deviation: float
    max_exponent: int
    """Of the format, now."""


class _Pass:
    def __init__(self, format: Format) -> None:
        self.format, self.calls = format, 0
        self.totals: Tensor | None = None
        """Counts of all, the saturated, the underflowed and the finite; two sums; the largest."""

    def count(self, size: Tensor, finite: Tensor, result: Tensor) -> None:
        masks = size > self.format.largest, (size > 0) & (result == 0), size.isfinite()
        sums = *(own.sum() for own in masks), finite.sum(), finite.square().sum(), finite.max()
        new = torch.stack([size.new_full((), size.numel()), *sums])
        if self.totals is not None:
            old = self.totals.to(new.device)
            new = torch.cat([(new + old)[:-1], torch.maximum(new, old)[-1:]])
        self.totals = new

    def statistics(self) -> Statistics:
        totals = [0.0] * 7 if self.totals is None else self.totals.tolist()
        count, saturated, underflowed, finite, total, squares, largest = totals
        whole = max(count, 1)
        shares = saturated / whole, underflowed / whole, (count - finite) / whole
        mean = total / max(finite, 1)
        deviation = math.sqrt(max(squares / max(finite, 1) - mean * mean, 0))
        return Statistics(int(count), *shares, largest, mean, deviation, self.format._top)


class Quantizer(nn.Module):
    """`quantize` as a layer. With `follow`, each pass's range moves with its data while training.

    The top exponent becomes `headroom` above that of the largest size ("max"), or of the mean size
    plus `deviations` standard deviations ("deviation"). That happens on each of the first calls,
    and then ever less often, down to once in `every`. With `rounds=False`, it only counts.
    """

    def __init__(
        self,
        forward: Format | None,
        backward: Format | None = None,
        *,
        follow: Literal["max", "deviation"] | None = None,
        headroom: int = 2,
        deviations: float = 4.0,
        every: int = 1024,
        rounds: bool = True,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        check_formats(forward=forward, backward=backward)
        if follow not in (None, "max", "deviation"):
            raise ValueError(f"follow must be None, 'max' or 'deviation', got {follow!r}")
        formats = {"forward": forward, "backward": backward}
        self._passes = {name: _Pass(own) for name, own in formats.items() if own is not None}
        self.follow, self.headroom = follow, as_int(headroom, "headroom", -64, 64)
        self.deviations, self.every = as_number(deviations, "deviations"), as_int(every, "every", 1)
        self.rounds, self.generator = rounds, generator

    def forward(self, x: Tensor) -> Tensor:
        if "forward" in self._passes and torch._C._current_graph_task_id() != -1:
            # Checkpointing is repeating a call, which must give what it gave before.
            own = partial(rounded, format=self._passes["forward"].format, generator=self.generator)
            return straight_through(x, own if self.rounds else None, self._rounder("backward"))
        return straight_through(x, self._rounder("forward"), self._rounder("backward"))

    def _rounder(self, name: str) -> Rounder | None:
        own = self._passes.get(name)
        return None if own is None else partial(self._round, own, self.training)

    def _round(self, own: _Pass, is_training: bool, x: Tensor) -> Tensor:
        if not x.numel():
            return x.clone()
        size = x.detach().double().abs()
        finite = size.nan_to_num(0, 0, 0)
        if self.follow and is_training:
            own.calls += 1
            # The gap doubles after every four moves.
            if own.calls % min(1 << max(own.calls.bit_length() - 3, 0), self.every) == 0:
                self._move_range(own, size[size.isfinite()])
        result = rounded(x, own.format, self.generator)
        own.count(size, finite, result)
        return result if self.rounds else x.clone()

    def _move_range(self, own: _Pass, sizes: Tensor) -> None:
        if not sizes.any():
            return
        reach = (
            sizes.max()
            if self.follow == "max"
            else sizes.mean() + self.deviations * sizes.std(correction=0)
        )
        top = math.frexp(float(reach.nan_to_num()))[1] - 1 + self.headroom
        own.format = replace(
            own.format, max_exponent=min(max(top, own.format._lowest_top), MOST_EXPONENT)
        )

    def statistics(self, *, reset: bool = False) -> dict[str, Statistics]:
        """For "forward" and "backward", whichever have a format, since the last reset."""
        found = {name: own.statistics() for name, own in self._passes.items()}
        for own in self._passes.values() if reset else ():
            own.totals = None
        return found

    def get_extra_state(self) -> Tensor:
        numbers = [(own.calls, own.format._top) for own in self._passes.values()]
        return torch.tensor(numbers, dtype=torch.int64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        for own, (calls, top) in zip(self._passes.values(), state.tolist(), strict=True):
            if self.follow:
                own.calls, own.format = calls, replace(own.format, max_exponent=top)
