"""A fixed choice of features, to read from a wide state and write back to it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from blockwright.core.arguments import as_int
from blockwright.layout.arrays import to_numpy
from blockwright.layout.geometry import MAX_SIDE, as_indices
from blockwright.layout.patterns.arguments import make_generator


class SparseProjection(nn.Module):
    """A fixed choice of features, for reading part of a wide state and writing back to it.

    Args:
        features: The size of the state's last axis.
        chosen: The indices of the features, in the order wanted. Or else their number: that many
            are then drawn at random, and sorted.
        seed: The seed of that draw. None gives another choice each time.

    Attributes:
        features: As given.
        indices: An int64 buffer with the chosen features.

    Raises:
        ValueError: `chosen` is out of range, or names a feature twice.
    """

    indices: Tensor

    def __init__(
        self, features: int, chosen: int | Sequence[int] | Tensor, *, seed: int | None = None
    ) -> None:
        super().__init__()
        self.features = as_int(features, "features", 1, MAX_SIDE)
        indices: np.ndarray
        if isinstance(chosen, int | np.integer):
            count = as_int(chosen, "chosen", 1, features)
            indices = np.sort(make_generator(seed).choice(features, count, replace=False))
        else:
            indices = as_indices(to_numpy(chosen, "chosen"), "chosen", features)
        if len(np.unique(indices)) < len(indices):
            raise ValueError("chosen names a feature twice")
        self.register_buffer("indices", torch.tensor(indices, dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        """Read the chosen features.

        Args:
            x: The state, `[..., features]`.

        Returns:
            `x[..., indices]`.

        Raises:
            ValueError: The last axis of `x` does not have the size `features`.
        """
        return self._check_input(x).index_select(-1, self.indices)

    def scatter(self, part: Tensor) -> Tensor:
        """Make a state that has `part` at the chosen features, and zeros at the others.

        Args:
            part: `[..., len(indices)]`.

        Returns:
            The state, `[..., features]`.
        """
        return self.scatter_add(part.new_zeros(*part.shape[:-1], self.features), part)

    def scatter_add(self, x: Tensor, part: Tensor) -> Tensor:
        """Add `part` to the chosen features of `x`.

        Args:
            x: The state, `[..., features]`. It is not changed.
            part: `[..., len(indices)]`.

        Returns:
            The new state.

        Raises:
            ValueError: The last axis of `x` does not have the size `features`.
        """
        return self._check_input(x).index_add(-1, self.indices, part)

    def scatter_mul(self, x: Tensor, part: Tensor) -> Tensor:
        """Multiply the chosen features of `x` by `part`.

        Args:
            x: The state, `[..., features]`. It is not changed.
            part: `[..., len(indices)]`.

        Returns:
            The new state.

        Raises:
            ValueError: The last axis of `x` does not have the size `features`.
        """
        return x.index_copy(-1, self.indices, self(x) * part)

    def _check_input(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.features,):
            raise ValueError(f"x has shape {tuple(x.shape)}, but must end in {self.features}")
        return x

    def extra_repr(self) -> str:
        return f"{len(self.indices)} of {self.features}"
