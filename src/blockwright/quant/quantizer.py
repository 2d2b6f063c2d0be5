"""A layer that rounds, keeps its formats' ranges on the data, and counts what they lose."""

import math
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from blockwright.core.arguments import as_int, as_number
from blockwright.interop import compat
from blockwright.quant.formats import MAX_EXPONENT, Format
from blockwright.quant.rounding import Rounder, check_formats, round_to_format, straight_through


class Statistics(NamedTuple):
    """What a `Quantizer` has seen in its forward or its backward pass, before rounding.

    Attributes:
        values: How many values it has seen.
        saturated: The share whose magnitude was above the format's largest number.
        underflowed: The share that were not zero, and rounded to zero.
        not_finite: The share that were NaN or infinite.
        largest, mean, deviation: The maximum, mean and standard deviation of the finite values'
            magnitudes.
        max_exponent: The exponent of the format's largest number, at present.
    """

    values: int
    saturated: float
    underflowed: float
    not_finite: float
    largest: float
    mean: float
    deviation: float
    max_exponent: int


class _Pass:
    """The format and the counts of the forward or the backward pass."""

    def __init__(self, format: Format) -> None:
        self.format, self.calls = format, 0
        self.totals: Tensor | None = None
        """Counts of all, the saturated, the underflowed and the finite; two sums; the largest."""

    def count(self, magnitude: Tensor, finite: Tensor, result: Tensor) -> None:
        underflows = (magnitude > 0) & (result == 0)
        masks = magnitude > self.format.largest, underflows, magnitude.isfinite()
        sums = *(mask.sum() for mask in masks), finite.sum(), finite.square().sum(), finite.max()
        new = torch.stack([magnitude.new_full((), magnitude.numel()), *sums])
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
        return Statistics(int(count), *shares, largest, mean, deviation, self.format._top_exponent)


class Quantizer(nn.Module):
    """A layer that does what `quantize` does, counts what is lost, and can follow the data's range.

    With `follow`, the forward and the backward pass each move their format's `max_exponent` to suit
    their data. That happens in training mode only: on each of the first eight calls, and then less
    and less often. The ranges are in the layer's `state_dict`. Under activation checkpointing, give
    each place in the model a separate `Quantizer`.

    Args:
        forward: The format of the output, or None to leave the values as they are.
        backward: The format of the gradient, or None to leave it as it is.
        follow: What the range must cover. `"max"` is the largest magnitude, and `"deviation"` is
            the mean magnitude plus `deviations` standard deviations. With None, ranges are fixed.
        headroom: How far `max_exponent` is set above the exponent of that number, from -64 to 64.
        deviations: The number of standard deviations for `follow="deviation"`.
        every: The longest gap between moves of a range, in calls.
        rounds: With False, values pass unchanged and are only counted. That shows whether a format
            would do, before you train in it.
        generator: The source of stochastic rounding. By default it follows `torch.manual_seed`.

    Attributes:
        follow, headroom, deviations, every, rounds, generator: As given.

    Raises:
        TypeError: A format is neither a `Format` nor None, or a number has the wrong type.
        ValueError: `follow` is unknown, or a number is out of range.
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
        self._passes = {name: _Pass(f) for name, f in formats.items() if f is not None}
        self.follow, self.headroom = follow, as_int(headroom, "headroom", -64, 64)
        self.deviations, self.every = as_number(deviations, "deviations"), as_int(every, "every", 1)
        self.rounds, self.generator = rounds, generator

    def forward(self, x: Tensor) -> Tensor:
        """Round `x` and count its values. The backward pass does the same for its gradient.

        Args:
            x: A floating-point tensor.

        Returns:
            A new tensor with the shape and dtype of `x`.

        Raises:
            TypeError: `x` is not a floating-point tensor.
        """
        if "forward" in self._passes and compat.is_in_backward():
            # Checkpointing is repeating a call, which must give what it gave before.
            format = self._passes["forward"].format
            rounder = partial(round_to_format, format=format, generator=self.generator)
            return straight_through(x, rounder if self.rounds else None, self._rounder("backward"))
        return straight_through(x, self._rounder("forward"), self._rounder("backward"))

    def _rounder(self, name: str) -> Rounder | None:
        pass_ = self._passes.get(name)
        return None if pass_ is None else partial(self._round, pass_, self.training)

    def _round(self, pass_: _Pass, is_training: bool, x: Tensor) -> Tensor:
        if not x.numel():
            return x.clone()
        magnitude = x.detach().double().abs()
        finite = magnitude.nan_to_num(0, 0, 0)
        if self.follow and is_training:
            pass_.calls += 1
            # The gap doubles after every four moves.
            if pass_.calls % min(1 << max(pass_.calls.bit_length() - 3, 0), self.every) == 0:
                self._move_range(pass_, magnitude[magnitude.isfinite()])
        result = round_to_format(x, pass_.format, self.generator)
        pass_.count(magnitude, finite, result)
        return result if self.rounds else x.clone()

    def _move_range(self, pass_: _Pass, magnitudes: Tensor) -> None:
        if not magnitudes.any():
            return
        reach = (
            magnitudes.max()
            if self.follow == "max"
            else magnitudes.mean() + self.deviations * magnitudes.std(correction=0)
        )
        top = math.frexp(float(reach.nan_to_num()))[1] - 1 + self.headroom
        pass_.format = replace(
            pass_.format, max_exponent=min(max(top, pass_.format._min_top_exponent), MAX_EXPONENT)
        )

    def statistics(self, *, reset: bool = False) -> dict[str, Statistics]:
        """Summarise the values that the layer has seen since the last reset.

        Args:
            reset: Start the counts again afterwards. The ranges stay as they are.

        Returns:
            A `Statistics` under `"forward"` and one under `"backward"`, for whichever have a
            format.
        """
        statistics = {name: pass_.statistics() for name, pass_ in self._passes.items()}
        for pass_ in self._passes.values() if reset else ():
            pass_.totals = None
        return statistics

    def get_extra_state(self) -> Tensor:
        numbers = [(pass_.calls, pass_.format._top_exponent) for pass_ in self._passes.values()]
        return torch.tensor(numbers, dtype=torch.int64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        for pass_, (calls, top) in zip(self._passes.values(), state.tolist(), strict=True):
            if self.follow:
                pass_.calls, pass_.format = (calls, replace(pass_.format, max_exponent=top))
