"""Refitting the kept weights so that a layer's outputs change as little as possible."""

import numpy as np
import torch
from torch import Tensor

from blockwright.layout import Layout
from blockwright.prune.statistics import InputStatistics

# Damping is at least _DAMPING, and grows as rows get scarce. On DistilBERT at 50%, the error in
# held-out logits was 2.73 at 0.01 and 2.84 at 0.1; with a fifth of the rows, it was 3.08 at a
# _SCARCITY of 0.1 and 3.14 at 0.02.
_DAMPING = 0.01
_SCARCITY = 0.1
_VARIANCE_FLOOR = 1e-6  # of the mean variance; among dead inputs, magnitude then decides


class LeastSquaresProblem:
    """The problem of matching a dense layer's outputs on inputs with these statistics.

    A bias absorbs the inputs' mean, so with one the weights need only match the variation around
    it. Inputs are scaled to unit spread, which keeps the systems well conditioned in fp32.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, inputs: InputStatistics) -> None:
        self._weight, self._bias, self.inputs = weight, bias, inputs
        moment = inputs.second_moment(centred=bias is not None)
        variance = moment.diagonal().clone()  # the moment is about to be scaled in place
        typical = float(variance.mean())
        floor = _VARIANCE_FLOOR * typical if typical > torch.finfo(moment.dtype).tiny ** 0.5 else 1
        self._std = variance.clamp_min(floor).sqrt()
        self._system = moment.div_(self._std).div_(self._std[:, None])
        # Damping pulls towards the dense weights, so a singular system still has one answer.
        damping = max(_DAMPING, _SCARCITY * len(variance) / inputs.effective_rows)
        self._evenly_damped = self._system.diagonal() + damping
        excess = _plausible_variance(variance, weight) / self._std.square()
        self._system.diagonal().add_(excess.nan_to_num(0, 0).clamp_min(1), alpha=damping)
        if (residual := inputs.residual(centred=bias is not None)) is not None:
            # The dense layer that best makes up for the residual is then the one to match.
            change = _solve_positive(self._system, (residual[1] / self._std).T).T
            change = change / self._std
            self._weight = weight + change
            self._bias = None if bias is None else bias + residual[0] - change @ inputs.mean

    def importance(self) -> Tensor:
        """Each weight times the spread of the input that it multiplies."""
        return self._weight * self._std

    def hessian(self) -> Tensor:
        """The Hessian of the error with respect to `importance`, for choosing what to remove.

        Quiet inputs get no extra damping here, which would make them look costly to remove.
        """
        return self._system.diagonal_scatter(self._evenly_damped)

    def solve(self, layout: Layout, taps: int = 1) -> tuple[Tensor, Tensor | None]:
        """The best [out, in x taps] weight that is zero outside `layout`, and the best bias."""
        height, width = layout.block
        scaled = self.importance()
        present = np.repeat(layout.to_mask(), width * taps, axis=1)[:, : scaled.shape[1]]
        fitted = torch.zeros_like(self._weight)
        # The outputs of one block row keep the same inputs, so they share one factorisation.
        for block_row, is_kept in enumerate(torch.from_numpy(present).to(scaled.device)):
            outputs = slice(block_row * height, (block_row + 1) * height)
            kept = is_kept.nonzero()[:, 0]
            fitted[outputs, kept] = self._weight[outputs, kept]
            if 0 < len(kept) < len(is_kept):
                kept_rows = self._system.index_select(0, kept)
                lost = kept_rows @ (scaled[outputs] * ~is_kept).T
                system = kept_rows.gather(1, kept.expand(len(kept), -1))
                fitted[outputs, kept] += _solve_positive(system, lost).T / self._std[kept]
        if self._bias is None:
            return fitted, None
        return fitted, self._bias + (self._weight - fitted) @ self.inputs.mean


def _plausible_variance(variance: Tensor, weight: Tensor) -> Tensor:
    """The variance that each input would have if it added the usual amount to the outputs.

    A hidden unit that was quiet throughout calibration may not be on other data. Damped by its
    own variance alone, it would take weights of hundreds of times the usual size.
    """
    strength = weight.square().sum(0)
    effect = variance * strength
    # A few inputs of a language model are thousands of times as large as the rest.
    usual = effect.clamp_max(effect.quantile(0.99, interpolation="lower")).mean()
    return usual / strength.clamp_min(strength.median())


def _solve_positive(system: Tensor, targets: Tensor) -> Tensor:
    # The system is symmetric, and its transpose is already in the order that LAPACK wants.
    factor, failed = torch.linalg.cholesky_ex(system.T)
    if failed:  # rounding outweighed the damping: leave these weights as they were
        return torch.zeros_like(targets)
    halfway = torch.linalg.solve_triangular(factor, targets, upper=False)
    solution: Tensor = torch.linalg.solve_triangular(factor.T, halfway, upper=True)
    return solution
