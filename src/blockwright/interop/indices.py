"""The indices of layouts and masks as tensors, and the way back."""

import ctypes
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from blockwright.interop import compat
from blockwright.layout import Layout, Mask

_memcmp = ctypes.CDLL("msvcrt" if hasattr(ctypes, "windll") else None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t]

# The layout that each index tensor held when it was last seen.
_last_layout: weakref.WeakKeyDictionary[torch.UntypedStorage, Layout] = weakref.WeakKeyDictionary()
_last_mask: weakref.WeakKeyDictionary[torch.UntypedStorage, Mask] = weakref.WeakKeyDictionary()
_last_gpu_layout: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[object, Layout]] = (
    weakref.WeakKeyDictionary()
)


def _as_tensor(indices: bytes) -> Tensor:
    """A new int32 CPU tensor, real even while a graph is traced."""
    return compat.real_tensor(np.frombuffer(indices, np.int32).copy())


def index_tensors(layout: Layout) -> tuple[Tensor, Tensor]:
    """(row_starts, block_cols)"""
    return _as_tensor(layout._row_starts), _as_tensor(layout._block_cols)


def layout_of(
    row_starts: Tensor, block_cols: Tensor, shape: Sequence[int], block: Sequence[int]
) -> Layout:
    """The checked layout that these tensors describe.

    A tensor can change unnoticed, so each call compares its bytes with the remembered layout's.
    On a GPU that would wait for the device, so its version stands for them. Kernels read their own
    copy of the checked indices, so a change that this misses cannot lead them astray.
    """
    if not (row_starts.is_cpu and block_cols.is_cpu):
        stamps = _stamp(row_starts), _stamp(block_cols), tuple(shape), tuple(block)
        last = _last_gpu_layout.get(block_cols.untyped_storage())
        if last is None or last[0] != stamps:
            last = stamps, Layout.from_compressed(row_starts, block_cols, shape, block)
            _last_gpu_layout[block_cols.untyped_storage()] = last
        return last[1]
    storage = block_cols.untyped_storage()
    layout = _last_layout.get(storage)
    if (
        layout is None
        or layout.shape != tuple(shape)
        or layout.block != tuple(block)
        or not _holds_bytes(row_starts, layout._row_starts)
        or not _holds_bytes(block_cols, layout._block_cols)
    ):
        layout = _last_layout[storage] = Layout.from_compressed(
            row_starts, block_cols, shape, block
        )
    return layout


def mask_of(table: Tensor) -> Mask:
    """The checked mask that this tensor holds, remembered as in `layout_of`."""
    mask = _last_mask.get(table.untyped_storage())
    if mask is None or not _holds_bytes(table, mask._table):
        if table.dtype is not torch.int32 or table.dim() != 1:
            raise TypeError(
                f"a mask's table must be a vector of int32, got {table.dtype} "
                f"of shape {tuple(table.shape)}"
            )
        mask = Mask._from_table(table.numpy(force=True).tobytes())
        _last_mask[table.untyped_storage()] = mask
    return mask


def _stamp(tensor: Tensor) -> object:
    """An inference tensor keeps no version, so it never looks the same twice."""
    version = object() if tensor.is_inference() else compat.version_of(tensor)
    return (
        weakref.ref(tensor.untyped_storage()),
        tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        version,
    )


def _holds_bytes(tensor: Tensor, expected: bytes) -> bool:
    return (
        tensor.dtype is torch.int32
        and tensor.is_cpu
        and tensor.shape == (len(expected) // 4,)
        and tensor.is_contiguous()
        and tensor.untyped_storage().nbytes() >= 4 * tensor.storage_offset() + len(expected)
        and _memcmp(tensor.data_ptr(), expected, len(expected)) == 0
    )


Layout._provide_index_tensors(index_tensors)
Mask._provide_index_tensors(lambda mask: _as_tensor(mask._table))
