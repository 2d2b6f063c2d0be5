"""A module that holds a block-sparse matrix, and reads its `Layout` from its buffers."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from blockwright.interop.compat import check_overridable, is_functorch_wrapper, version_of
from blockwright.interop.indices import layout_of
from blockwright.layout import Layout
from blockwright.nn.layer_state import index_state


class SparseMatrix(nn.Module):
    """The part of a sparse layer that the hooks need: its blocks, and where they are.

    The buffers say which blocks are present, so that whatever copies a module's state copies its
    pattern too. Kernels need a checked `Layout`, which is cached until the buffers change.

    Attributes:
        values: The parameter that holds the blocks, as `[nnz, block rows, block columns x taps]`.
            A linear layer has one tap. Each block is stored column by column, so flatten it with
            `reshape` and not with `view`.
        row_starts: An int32 buffer. Block row `r` has the blocks from `row_starts[r]` up to
            `row_starts[r + 1]`.
        block_cols: An int32 buffer with each block's block column, `[nnz]`.
        matrix_shape: An int32 buffer that holds `(out, in)`.
    """

    values: nn.Parameter
    row_starts: Tensor
    block_cols: Tensor
    matrix_shape: Tensor

    # The last known layout, then the two buffers that held it and their versions at the time.
    _layout_cache: tuple[Layout, Tensor | None, Tensor | None, object, object]

    def __init__(self, shape: tuple[int, int], taps: int) -> None:
        check_overridable()
        super().__init__()
        self._shape, self._taps = shape, taps

    @property
    def layout(self) -> Layout:
        """Which blocks are present. Change it with `bw.set_layout`. It also follows the buffers
        when they are replaced or overwritten in place, but not a write through `.data` or NumPy."""
        return self._read_indices() or self._layout_cache[0]

    def _structure(self) -> tuple[Tensor, Tensor, tuple[int, int]]:
        """`row_starts`, `block_cols`, and the shape with a column for each input and tap."""
        return self.row_starts, self.block_cols, (self._shape[0], self._shape[1] * self._taps)

    def _read_indices(self) -> Layout | None:
        """The layout that the buffers hold, or None if they are meta or being traced."""
        starts, cols = self.row_starts, self.block_cols
        cached, cached_starts, cached_cols, *versions = self._layout_cache
        same_tensors = starts is cached_starts and cols is cached_cols
        if same_tensors and [version_of(starts), version_of(cols)] == versions:
            return cached
        if not (_is_readable(starts) and _is_readable(cols)):
            return None
        block = self.values.shape[1], self.values.shape[2] // self._taps
        layout = layout_of(starts, cols, self._shape, block)
        # An equal layout that is already in use has its kernels' plans.
        self._cache_layout(cached if layout == cached else layout)
        return self._layout_cache[0]

    def _cache_layout(self, layout: Layout) -> None:
        """Record that the buffers hold `layout`."""
        starts, cols = self.row_starts, self.block_cols
        cache: Any = layout, None, None, 0, 0
        # Inference tensors keep no version, so they are read again on every call.
        if all(_is_readable(index) and not index.is_inference() for index in (starts, cols)):
            cache = layout, starts, cols, version_of(starts), version_of(cols)
        self.__dict__["_layout_cache"] = cache

    def _write_indices(self, layout: Layout) -> None:
        """Make new buffers for `layout`, on the device of `values`."""
        with torch.inference_mode(False):
            for name, tensor in index_state(layout, self.values.device).items():
                self.register_buffer(name, tensor)
        self._cache_layout(layout)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        layout, before = self.layout, self.block_cols
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        # to_empty() leaves the buffers blank, and type() makes them floating-point.
        if self.block_cols is not before:
            self._write_indices(layout)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # The first release's pickles call the cache `_seen`.
        layout = (vars(self).pop("_seen", None) or self._layout_cache)[0]
        self._layout_cache = layout, None, None, 0, 0  # copied buffers count their versions afresh


def _is_readable(index: Tensor) -> bool:
    """Whether `index` has numbers that Python may look at."""
    return type(index) is Tensor and not index.is_meta and not is_functorch_wrapper(index)
