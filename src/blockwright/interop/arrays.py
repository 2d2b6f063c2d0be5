"""All that `layout/` needs of PyTorch. It imports nothing from there, so there is no circle."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from blockwright.interop import flex


class TorchOps:
    """A layout's array operations on tensors, and conversions of PyTorch's sparse forms."""

    wrap_mask_mod = staticmethod(flex.wrap_mask_mod)
    read_block_mask = staticmethod(flex.read_block_mask)

    def convert(self, array: Any, name: str) -> Any:
        if array.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor, got one with layout {array.layout}")
        return array

    def to_numpy(self, array: Tensor) -> NDArray[Any]:
        if array.dtype == torch.bfloat16:
            array = array.float()
        return array.numpy(force=True)

    def index(self, indices: NDArray[Any], like: Tensor) -> Tensor:
        tensor = torch.tensor(indices, dtype=torch.int64, device=like.device)
        return tensor if tensor.numel() else tensor.new_empty(tensor.shape)  # with a stride of 1

    def zeros(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        return like.new_zeros(shape)

    def permute(self, array: Tensor, axes: tuple[int, ...]) -> Tensor:
        return array.permute(axes)

    def contiguous(self, array: Tensor) -> Tensor:
        return array.contiguous()

    def add_at(self, array: Tensor, indices: Tensor, addends: Tensor) -> None:
        array.index_add_(0, indices, addends)

    def make_bsr(
        self, row_starts: Any, block_cols: Any, values: Any, shape: tuple[int, int]
    ) -> Tensor:
        """The indices must be a layout's, since they are not checked again."""
        values = values if isinstance(values, Tensor) else _from_numpy(values)
        indices = self.index(row_starts, values), self.index(block_cols, values)
        return torch.sparse_bsr_tensor(
            *indices, values, shape, device=values.device, check_invariants=False
        )

    def split_bsr(self, tensor: Tensor) -> tuple[Tensor, Tensor, Tensor, tuple[int, int]]:
        """The arguments of `make_bsr`."""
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
        return tensor.crow_indices(), tensor.col_indices(), tensor.values(), (rows, cols)


def _from_numpy(array: NDArray[Any]) -> Tensor:
    if array.dtype.name == "bfloat16":  # torch does not know NumPy's, from ml_dtypes
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
