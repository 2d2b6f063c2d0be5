"""The mean and covariance of a layer's inputs, gathered one batch at a time."""

import torch
from torch import Tensor

_PANEL = 384  # the scatter matrix is symmetric, so only panels of its lower half are summed


class InputStatistics:
    """Running moments of rows of `features` numbers. Rows that are not finite are left out."""

    def __init__(self, features: int, dtype: torch.dtype, device: torch.device) -> None:
        self.rows = 0
        self.non_finite_rows = 0
        self.mean = torch.zeros(features, dtype=dtype, device=device)
        self._scatter = torch.zeros(features, features, dtype=dtype, device=device)

    def add(self, rows: Tensor) -> None:
        rows = rows.to(self.mean.dtype)
        if not rows.sum().isfinite():
            finite = rows.isfinite().all(dim=1)
            self.non_finite_rows += int((~finite).sum())
            rows = rows[finite]
        if not len(rows):
            return
        # Each batch is centred on its own mean, since E[xx'] - E[x]E[x]' cancels badly in fp32.
        # One more row then accounts for the gap between that mean and the earlier batches'.
        total = self.rows + len(rows)
        batch_mean = rows.mean(dim=0)
        gap = batch_mean - self.mean
        gap_row = gap * (self.rows * len(rows) / total) ** 0.5
        centred = torch.cat([rows - batch_mean, gap_row[None]])
        with torch.autocast(rows.device.type, enabled=False):
            for start in range(0, len(self.mean), _PANEL):
                stop = start + _PANEL
                self._scatter[start:stop, :stop].addmm_(centred[:, start:stop].T, centred[:, :stop])
        self.mean += gap * (len(rows) / total)
        self.rows = total

    def second_moment(self, *, centred: bool) -> Tensor:
        """The covariance if `centred`, or else E[xx']."""
        moment = self._scatter.tril().add_(self._scatter.tril(-1).T).div_(self.rows)
        return moment if centred else moment.addr_(self.mean, self.mean)
