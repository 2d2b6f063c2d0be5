"""A layout's indices as tensors, and the way back."""

import ctypes
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from blockwright.layout import Layout

_memcmp = ctypes.CDLL("msvcrt" if hasattr(ctypes, "windll") else None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t]

# The layout that each index tensor held when it was last seen.
_last_seen: weakref.WeakKeyDictionary[torch.UntypedStorage, Layout] = weakref.WeakKeyDictionary()


def index_tensors(layout: Layout) -> tuple[Tensor, Tensor]:
    """New int32 CPU tensors (row_starts, block_cols), real even while a graph is traced."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
        return (
            torch.from_numpy(layout.row_starts.copy()),
            torch.from_numpy(layout.block_cols.copy()),
        )


def layout_of(
    row_starts: Tensor, block_cols: Tensor, shape: Sequence[int], block: Sequence[int]
) -> Layout:
    """The checked layout that these tensors describe.

    A tensor can change unnoticed, so each call compares its bytes with the remembered layout's.
    """
    storage = block_cols.untyped_storage()
    layout = _last_seen.get(storage)
    if (
        layout is None
        or layout.shape != tuple(shape)
        or layout.block != tuple(block)
        or not _holds(row_starts, layout._row_starts)
        or not _holds(block_cols, layout._block_cols)
    ):
        layout = _last_seen[storage] = Layout.from_compressed(row_starts, block_cols, shape, block)
    return layout


def _holds(tensor: Tensor, expected: bytes) -> bool:
    return (
        tensor.dtype is torch.int32
        and tensor.is_cpu
        and tensor.shape == (len(expected) // 4,)
        and tensor.is_contiguous()
        and tensor.untyped_storage().nbytes() >= 4 * tensor.storage_offset() + len(expected)
        and _memcmp(tensor.data_ptr(), expected, len(expected)) == 0
    )


Layout._provide_index_tensors(index_tensors)
