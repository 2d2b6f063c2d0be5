"""Optimal Brain Surgeon, by blocks: what each costs to remove, once the rest are refitted.

The outputs of a block row keep the same inputs, so they share one inverse Hessian. Each round
removes a row's cheapest blocks, and updates its weights and that inverse exactly. The updates wait
in a factor L until half the blocks are gone, and only then is the smaller inverse formed. Removing
all of n inputs so takes 0.6 n^3 FLOPs, nearly all in large matrix products.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from blockwright.core.integers import ceil_div, round_up
from blockwright.layout.geometry import Pair

_ROUNDS_TO_HALVE = 8
_WORKING_BYTES = 64 << 20
# A layer whose block rows x inputs^3 exceed this is treated as several independent runs of
# inputs. Only the choice of blocks suffers: the final refit is exact.
_MAX_WORK = 1.5e12


def removal_costs(
    weight: Tensor, hessian: Tensor, block: Pair, rows: slice = slice(None)
) -> Tensor:
    """[block `rows`, block columns]: the rise in the squared error as each block goes, in its turn.

    Costs rise in the order of removal, so any threshold leaves a set that the removal reached.
    """
    (outs, ins), (height, width) = weight.shape, block
    strips = F.pad(weight, (0, -ins % width, 0, -outs % height)).unflatten(0, (-1, height))
    widest = max(int((_MAX_WORK / (len(strips) * ins)) ** 0.5), width)
    run = round_up(ceil_div(ins, ceil_div(ins, widest)), width)
    costs = []
    for first in range(0, ins, run):
        weights = strips[rows, :, first : first + run]
        inverse = _invert(hessian[first : first + run, first : first + run], weights.shape[2])
        chunks = weights.split(max(_WORKING_BYTES // inverse.nbytes, 1))
        costs.append(torch.cat([_remove_all_blocks(chunk, inverse, width) for chunk in chunks]))
    return torch.cat(costs, 1)


def _invert(hessian: Tensor, size: int) -> Tensor:
    """The inverse, padded with the identity up to `size`."""
    factor, failed = torch.linalg.cholesky_ex(hessian)
    inverse: Tensor = (
        torch.diag(1 / hessian.diagonal()) if failed else torch.cholesky_inverse(factor)
    )
    if size == len(inverse):
        return inverse.contiguous()
    padded: Tensor = torch.block_diag(inverse, torch.eye(size - len(inverse)).to(inverse))
    return padded


def _remove_all_blocks(weights: Tensor, inverse: Tensor, width: int) -> Tensor:
    """The costs for [block rows, outputs, inputs], which all begin with this inverse."""
    rows = torch.arange(len(weights), device=weights.device)[:, None]
    block_cols = torch.arange(weights.shape[2] // width, device=rows.device).expand(len(rows), -1)
    weights, inverses = weights.clone(), inverse.expand(len(rows), -1, -1)
    order, costs = [], []
    while block_cols.shape[1]:
        stage = _HalvingStage(weights, inverses, width)
        for count in stage.rounds:
            removed, cost = stage.remove(count)
            order.append(block_cols[rows, removed])
            costs.append(cost)
        kept, weights, inverses = stage.survivors()
        block_cols = block_cols[rows, kept]
    rising = torch.cat(costs, 1).nan_to_num(torch.finfo(weights.dtype).max).sort(1).values
    return torch.empty_like(rising).scatter_(1, torch.cat(order, 1), rising)


class _HalvingStage:
    """Removes half of each block row's blocks, in `rounds`.

    The current inverse is `inverses - L.T @ L`, where L is the filled rows of `_factor`.
    """

    def __init__(self, weights: Tensor, inverses: Tensor, width: int) -> None:
        count, _, inputs = weights.shape
        blocks = inputs // width
        leaving = ceil_div(blocks, 2)
        step = ceil_div(leaving, _ROUNDS_TO_HALVE)
        self.rounds = [min(step, leaving - done) for done in range(0, leaving, step)]
        self._weights, self._inverses, self._width = weights, inverses, width
        self._rows = torch.arange(count, device=weights.device)[:, None]
        self._factor, self._filled = weights.new_empty(count, leaving * width, inputs), 0
        self._is_removed = weights.new_zeros(count, blocks, dtype=torch.bool)
        by_block = inverses.unflatten(2, (blocks, width)).unflatten(1, (blocks, width))
        self._diagonal = by_block.diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2).contiguous()

    def _inputs_of(self, blocks: Tensor) -> Tensor:
        within = torch.arange(self._width, device=blocks.device)
        return (blocks[..., None] * self._width + within).flatten(1)

    def _by_block(self, matrix: Tensor) -> Tensor:
        """[block rows, n, inputs] as [block rows, blocks, block inputs, n]."""
        return torch.unflatten(matrix, 2, (-1, self._width)).permute(0, 2, 3, 1)

    def _saliency(self) -> Tensor:
        saliency: Tensor
        if self._width == 1:
            saliency = self._weights.square().sum(1) / self._diagonal[..., 0, 0].abs()
        else:
            (whitened,) = _whiten(self._diagonal, self._by_block(self._weights))
            saliency = whitened.square().sum((2, 3))
        saliency = saliency.nan_to_num(torch.finfo(saliency.dtype).max)
        return saliency.masked_fill(self._is_removed, torch.inf)

    def remove(self, count: int) -> tuple[Tensor, Tensor]:
        """Remove each row's cheapest blocks. Returns them, and what each added to the error."""
        blocks = self._saliency().topk(count, largest=False).indices
        self._is_removed[self._rows, blocks] = True
        inputs, earlier = self._inputs_of(blocks), self._factor[:, : self._filled]
        inverse_rows = self._inverses[self._rows, inputs]
        inverse_rows.baddbmm_(_gather_columns(earlier, inputs).mT, earlier, alpha=-1)
        removed = _gather_columns(self._weights, inputs).mT
        lost, new = _whiten(_gather_columns(inverse_rows, inputs), removed, inverse_rows)
        self._weights.baddbmm_(lost.mT, new, alpha=-1)
        self._factor[:, self._filled : self._filled + new.shape[1]] = new
        self._filled += new.shape[1]
        if self._width == 1:
            self._diagonal[..., 0, 0] -= new.square().sum(1)
        else:
            self._diagonal -= self._by_block(new) @ self._by_block(new).mT
        return blocks, lost.square().sum(2).unflatten(1, (count, self._width)).sum(2)

    def survivors(self) -> tuple[Tensor, Tensor, Tensor]:
        """The blocks that are left, their weights, and their inverses."""
        kept = self._is_removed.int().argsort(dim=1, stable=True)[:, : -sum(self.rounds)]
        inputs = self._inputs_of(kept)
        factor = _gather_columns(self._factor, inputs)
        inverses = _gather_columns(self._inverses[self._rows, inputs], inputs)
        inverses.baddbmm_(factor.mT, factor, alpha=-1)
        return kept, _gather_columns(self._weights, inputs), inverses


def _gather_columns(matrices: Tensor, columns: Tensor) -> Tensor:
    return matrices.gather(2, columns[:, None].expand(-1, matrices.shape[1], -1))


def _whiten(squares: Tensor, *matrices: Tensor) -> list[Tensor]:
    """C^-1 @ each matrix, where C C.T = squares. Zeros where rounding has spoilt a square."""
    factor, failed = torch.linalg.cholesky_ex(squares)
    identity = torch.eye(squares.shape[-1]).to(squares)
    # A product with the small inverse is several times as fast as a triangular solve.
    inverse_factor = torch.linalg.solve_triangular(factor, identity, upper=False)
    inverse_factor = inverse_factor.masked_fill((failed != 0)[..., None, None], 0)
    return [inverse_factor @ matrix for matrix in matrices]
