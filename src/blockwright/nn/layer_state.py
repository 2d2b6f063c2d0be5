"""A sparse layer's layout as entries of a state_dict, and the way back."""

from collections.abc import Mapping

import torch
from torch import Tensor

from blockwright.layout import Layout

INDEX_NAMES = ("row_starts", "block_cols", "matrix_shape")


def index_state(layout: Layout, device: torch.device | None = None) -> dict[str, Tensor]:
    """New tensors that hold `layout`, under the names that a layer gives them."""
    contents = layout.row_starts, layout.block_cols, layout.shape
    return {
        name: torch.tensor(content, dtype=torch.int32, device=device)
        for name, content in zip(INDEX_NAMES, contents, strict=True)
    }


def stored_layout(
    state: Mapping[str, object], prefix: str, shape: tuple[int, int], taps: int = 1
) -> Layout:
    """The layout of the layer stored under `prefix`, whose matrix must have this shape.

    Raises ValueError or TypeError unless the layer's tensors all agree with each other.
    """
    values, row_starts, block_cols, matrix_shape = (
        _get_tensor(state, prefix, name) for name in ("values", *INDEX_NAMES)
    )
    if matrix_shape.shape != (2,) or tuple(matrix_shape.tolist()) != shape:
        raise ValueError(
            f"matrix_shape is {matrix_shape.flatten()[:8].tolist()}, "
            f"but the layer's (out, in) is {shape}"
        )
    if values.ndim != 3 or not values.is_floating_point() or values.shape[2] % taps:
        raise ValueError(
            "values must be floating-point, with shape [blocks, block rows, block columns"
            f"{f' x {taps}' if taps > 1 else ''}], "
            f"got {values.dtype} with shape {tuple(values.shape)}"
        )
    block = values.shape[1], values.shape[2] // taps
    layout = Layout.from_compressed(row_starts, block_cols, shape, block)
    if len(values) != layout.nnz:
        raise ValueError(f"values has {len(values)} blocks, but block_cols has {layout.nnz}")
    for name in ("bias", "gain"):
        if prefix + name in state and (size := _get_tensor(state, prefix, name).shape) != shape[:1]:
            raise ValueError(f"{name} has shape {tuple(size)}, but the layer needs {shape[:1]}")
    return layout


def _get_tensor(state: Mapping[str, object], prefix: str, name: str) -> Tensor:
    if prefix + name not in state:
        raise ValueError(
            f"{name} is missing; a layout is loaded from values, {', '.join(INDEX_NAMES)} together"
        )
    tensor = state[prefix + name]
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.is_meta and name in INDEX_NAMES:
        raise ValueError(f"{name} is on the meta device, so it holds no layout")
    return tensor
