"""The array operations that a layout needs, on torch tensors."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


class TorchOps:
    def convert(self, array: Tensor, name: str) -> Tensor:
        if array.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor, got one with layout {array.layout}")
        return array

    def to_numpy(self, array: Tensor) -> NDArray[Any]:
        if array.dtype == torch.bfloat16:
            array = array.float()
        return array.numpy(force=True)

    def index(self, indices: NDArray[Any], like: Tensor) -> Tensor:
        return torch.tensor(indices, dtype=torch.int64, device=like.device)

    def zeros(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        return like.new_zeros(shape)

    def permute(self, array: Tensor, axes: tuple[int, ...]) -> Tensor:
        return array.permute(axes)

    def contiguous(self, array: Tensor) -> Tensor:
        return array.contiguous()

    def add_at(self, array: Tensor, indices: Tensor, addends: Tensor) -> None:
        array.index_add_(0, indices, addends)
