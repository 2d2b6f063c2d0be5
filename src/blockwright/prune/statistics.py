"""The mean and covariance of a layer's inputs, gathered one batch at a time."""

import torch
from torch import Tensor

from blockwright.cpu.products import matmul
from blockwright.interop.ranks import Ranks

_PANEL = 384  # the scatter matrix is symmetric, so only panels of its lower half are summed


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """On AMD's CPUs, PyTorch's own product takes twice as long."""
    matmul(a.detach(), b.detach(), out=total, beta=1.0)


class InputStatistics:
    """Running moments of rows of `features` numbers. Rows that are not finite are left out.

    A row may have a weight, and a residual: the target output less the layer's output for it.
    """

    def __init__(self, features: int, dtype: torch.dtype, device: torch.device) -> None:
        self.rows = 0
        self.non_finite_rows = 0
        self.mean = torch.zeros(features, dtype=dtype, device=device)
        self._weight = self._squared_weights = 0.0
        self._scatter = torch.zeros(features, features, dtype=dtype, device=device)
        self._residual: tuple[Tensor, Tensor] | None = None  # its sum, and that times the inputs
        self._origin = self.mean.clone()  # near the mean, so that this sum does not cancel

    @property
    def total_weight(self) -> float:
        return self._weight

    @property
    def effective_rows(self) -> float:
        """The effective sample size: how many rows of equal weight would say as much."""
        return self._weight**2 / self._squared_weights

    def add(
        self, rows: Tensor, weights: Tensor | None = None, residual: Tensor | None = None
    ) -> None:
        rows = rows.to(self.mean.dtype)
        weights = rows.new_ones(len(rows)) if weights is None else weights.to(rows)
        if not rows.sum().isfinite():
            finite = rows.isfinite().all(dim=1)
            self.non_finite_rows += int((~finite).sum())
            rows, weights = rows[finite], weights[finite]
            residual = None if residual is None else residual[finite]
        if len(rows):
            with torch.autocast(rows.device.type, enabled=False):
                self._add(rows, weights[:, None], residual)

    def _add(self, rows: Tensor, weights: Tensor, residual: Tensor | None) -> None:
        # Each batch is centred on its own mean, since E[xx'] - E[x]E[x]' cancels badly in fp32.
        # One more row then accounts for the gap between that mean and the earlier batches'.
        batch_weight = float(weights.sum())
        total, shares = self._weight + batch_weight, (weights / batch_weight).T[0]
        rough = shares @ rows
        # Some BLAS kernels round that sum by many ulps, so a second one sums what it missed.
        batch_mean = rough + shares @ (rows - rough)
        gap = batch_mean - self.mean
        gap_row = gap * (self._weight * batch_weight / total) ** 0.5
        centred = torch.cat([(rows - batch_mean).mul_(weights.sqrt()), gap_row[None]])
        for start in range(0, len(self.mean), _PANEL):
            stop = start + _PANEL
            panel = self._scatter[start:stop, :stop]
            _add_product(panel, centred[:, start:stop].T, centred[:, :stop])
        self.mean += gap * (batch_weight / total)
        self.rows, self._weight = self.rows + len(rows), total
        self._squared_weights += float(weights.square().sum())
        if residual is not None:
            weighted = residual.to(rows).nan_to_num(0, 0, 0) * weights
            if self._residual is None:
                outputs = weighted.shape[1]
                self._residual = rows.new_zeros(outputs), rows.new_zeros(outputs, len(self.mean))
                self._origin = batch_mean
            self._residual[0].add_(weighted.sum(0))
            _add_product(self._residual[1], weighted.T, rows - self._origin)

    def sum_over(self, ranks: Ranks) -> None:
        """Become the statistics of all these ranks' rows."""
        if ranks.size == 1:
            return
        local_weight, widths = (
            self._weight,
            ranks.from_each(self._residual and len(self._residual[0])),
        )
        rows, non_finite, self._weight, self._squared_weights = ranks.sums(
            self.rows, self.non_finite_rows, local_weight, self._squared_weights
        )
        self.rows, self.non_finite_rows = int(rows), int(non_finite)
        if not self.rows:
            return
        mean = ranks.sum(self.mean * (local_weight / self._weight))
        gap, self.mean = self.mean - mean, mean
        ranks.sum(self._scatter.addr_(gap, gap, alpha=local_weight))
        if outputs := max(width or 0 for width in widths):
            zeros = mean.new_zeros(outputs), mean.new_zeros(outputs, len(mean))
            total, moment = self._residual or zeros
            moment.addr_(total, self._origin - mean)
            self._residual, self._origin = (ranks.sum(total), ranks.sum(moment)), mean

    def second_moment(self, *, centred: bool) -> Tensor:
        """The covariance if `centred`, or else E[xx']."""
        moment = self._scatter.tril().add_(self._scatter.tril(-1).T).div_(self._weight)
        return moment if centred else moment.addr_(self.mean, self.mean)

    def residual(self, *, centred: bool) -> tuple[Tensor, Tensor] | None:
        """The residual's mean, and its [out, in] moment with the inputs, as in `second_moment`."""
        if self._residual is None:
            return None
        mean, moment = (total / self._weight for total in self._residual)
        return mean, moment.addr_(mean, self._origin - self.mean if centred else self._origin)
