"""Putting torch BSR tensors together, and taking them apart."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from blockwright.layout.bsr import BsrParts


def assemble(parts: BsrParts) -> Tensor:
    values = parts.values if isinstance(parts.values, Tensor) else _as_tensor(parts.values)
    row_starts, block_cols = (
        torch.tensor(indices, dtype=torch.int64, device=values.device)
        for indices in (parts.row_starts, parts.block_cols)
    )
    # The indices are a layout's, so they have been checked already.
    return torch.sparse_bsr_tensor(
        row_starts, block_cols, values, parts.shape, device=values.device, check_invariants=False
    )


def take_apart(tensor: Tensor) -> BsrParts:
    if tensor.layout != torch.sparse_bsr:
        raise TypeError(
            f"tensor must have the layout torch.sparse_bsr, got {tensor.layout}; "
            "convert it with tensor.to_sparse_bsr(blocksize)"
        )
    if tensor.ndim != 2:
        raise ValueError(
            f"tensor must be one matrix, with no batch or dense dimensions; "
            f"got shape {tuple(tensor.shape)}"
        )
    rows, cols = tensor.shape
    return BsrParts(tensor.crow_indices(), tensor.col_indices(), tensor.values(), (rows, cols))


def _as_tensor(array: NDArray[np.generic]) -> Tensor:
    if array.dtype.name == "bfloat16":  # torch does not know NumPy's, from ml_dtypes
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
