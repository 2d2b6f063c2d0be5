"""The few array operations that a layout needs, for NumPy arrays and torch tensors alike."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from blockwright.interop.arrays import TorchOps


class _NumpyOps:
    """`TorchOps` has the same methods for tensors."""

    def convert(self, array: Any, name: str) -> Any:
        converted = np.asarray(array)
        if converted.dtype.kind in "OSU":
            raise TypeError(
                f"{name} must be a numeric array or tensor, got {type(array).__name__} "
                f"(dtype {converted.dtype})"
            )
        return converted

    def to_numpy(self, array: Any) -> NDArray[Any]:
        return np.asarray(array)

    def index(self, indices: NDArray[Any], like: Any) -> Any:
        return indices

    def zeros(self, shape: tuple[int, ...], like: Any) -> Any:
        return np.zeros(shape, like.dtype)

    def permute(self, array: Any, axes: tuple[int, ...]) -> Any:
        return array.transpose(axes)

    def contiguous(self, array: Any) -> Any:
        return np.ascontiguousarray(array)

    def add_at(self, array: Any, indices: Any, addends: Any) -> None:
        np.add.at(array, indices, addends)


def is_tensor(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def torch_ops() -> "TorchOps":
    """This package's only way to PyTorch."""
    from blockwright.interop.arrays import TorchOps

    return TorchOps()


def ops_for(array: object) -> "_NumpyOps | TorchOps":
    return torch_ops() if is_tensor(array) else _NumpyOps()


def to_numpy(array: object, name: str) -> NDArray[Any]:
    ops = ops_for(array)
    return ops.to_numpy(ops.convert(array, name))


def input_major(values: Any) -> Any:
    """`values` with each block stored column by column, as the kernels read it."""
    ops = ops_for(values)
    return ops.permute(ops.contiguous(ops.permute(values, (0, 2, 1))), (0, 2, 1))
