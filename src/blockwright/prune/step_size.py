"""A learning rate for distillation that needs no tuning for each model.

Adam's random walk adds about a quarter of the rate, times the sum of the gradients' sizes, to the
loss. A pruned model begins close to its best, so a usual rate adds more than training takes away.
Here the rate is the one at which that noise is a fixed share of the loss.
"""

import math

import torch

_NOISE_SHARE = 0.35
_MOST_RATE = 1e-3  # where the gradients vanish but the loss does not, the rule has no bound
_AVERAGED_LOSSES = 50
_STEPS_BETWEEN_SUMS = 12


class NoiseLimitedRate:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        """`optimizer` is an Adam with one group. It may have taken steps already."""
        self._optimizer, self._steps, self._loss, self._sizes = optimizer, 0, 0.0, 0.0

    @property
    def state(self) -> tuple[int, float, float]:
        return self._steps, self._loss, self._sizes

    @state.setter
    def state(self, stored: tuple[int, float, float]) -> None:
        self._steps, self._loss, self._sizes = stored

    def _sum_gradient_sizes(self) -> float:
        beta = self._optimizer.param_groups[0]["betas"][1]
        sums = (
            state["exp_avg_sq"].sqrt().sum() / math.sqrt(1 - beta ** float(state["step"]))
            for state in self._optimizer.state.values()
        )
        return float(sum(sums))

    def set(self, loss: float, pace: float) -> None:
        """Before each step. `pace` is the schedule's factor, from 0 to 1."""
        if self._steps < _STEPS_BETWEEN_SUMS or not self._steps % _STEPS_BETWEEN_SUMS:
            self._sizes = self._sum_gradient_sizes()
        self._steps += 1
        self._loss += (loss - self._loss) / min(self._steps, _AVERAGED_LOSSES)
        rate = 4 * _NOISE_SHARE * max(self._loss, 0) / (self._sizes or math.inf)
        self._optimizer.param_groups[0]["lr"] = pace * min(rate, _MOST_RATE)
