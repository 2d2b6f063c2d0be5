"""A fixed choice of features, to read from a wide state and write back to it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from blockwright.core.arguments import as_int
from blockwright.layout.arrays import to_numpy
from blockwright.layout.geometry import MAX_SIDE, as_indices
from blockwright.layout.patterns.arguments import generator


class SparseProjection(nn.Module):
    """Picks some of the last axis's `features`: a list, or that many at random, in rising order."""

    indices: Tensor

    def __init__(
        self, features: int, chosen: int | Sequence[int] | Tensor, *, seed: int | None = None
    ) -> None:
        super().__init__()
        self.features = as_int(features, "features", 1, MAX_SIDE)
        indices: np.ndarray
        if isinstance(chosen, int | np.integer):
            count = as_int(chosen, "chosen", 1, features)
            indices = np.sort(generator(seed).choice(features, count, replace=False))
        else:
            indices = as_indices(to_numpy(chosen, "chosen"), "chosen", features)
        if len(np.unique(indices)) < len(indices):
            raise ValueError("chosen names a feature twice")
        self.register_buffer("indices", torch.tensor(indices, dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        return self._whole(x).index_select(-1, self.indices)

    def scatter(self, part: Tensor) -> Tensor:
        """`part` at the chosen features, and zeros at the others."""
        return self.scatter_add(part.new_zeros(*part.shape[:-1], self.features), part)

    def scatter_add(self, x: Tensor, part: Tensor) -> Tensor:
        return self._whole(x).index_add(-1, self.indices, part)

    def scatter_mul(self, x: Tensor, part: Tensor) -> Tensor:
        return x.index_copy(-1, self.indices, self(x) * part)

    def _whole(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.features,):
            raise ValueError(f"x has shape {tuple(x.shape)}, but must end in {self.features}")
        return x

    def extra_repr(self) -> str:
        return f"{len(self.indices)} of {self.features}"
