"""Products on made-up operands, for the tuner to time and check.

The operands are -1, 0 and 1, so that every order of summing gives the same bits. Part of the first
result is checked against float64, and every later one must equal it everywhere.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from blockwright.core.integers import round_up
from blockwright.cpu.common.dtypes import aligned_empty, dtype_of
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.common.view import View
from blockwright.cpu.dense.launch import DenseLaunch, Epilogue
from blockwright.cpu.sparse.launch import SparseCall, SparseLaunch
from blockwright.jit.scalars import Scalar
from blockwright.tuning.choice import Choice
from blockwright.tuning.search import RunCandidate

_CHECKED = 4  # rows, or blocks, worked out in float64


def _ternary(shape: tuple[int, ...], scalar: Scalar, seed: int) -> np.ndarray:
    array = aligned_empty(shape, dtype_of(scalar))
    array[...] = np.random.default_rng(seed).integers(-1, 2, shape, np.int8)
    return array


def _sample_indices(count: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, _CHECKED).astype(int))


class _CheckedTrial:
    result: np.ndarray
    _checked: np.ndarray
    _expected: np.ndarray
    _first: bytes | None = None

    def is_right(self, run: RunCandidate) -> bool:
        self.result.fill(np.nan)
        run()
        if self._first is not None:
            return bool((self.result + 0).tobytes() == self._first)
        self._first = (self.result + 0).tobytes()  # adding 0 makes every zero positive
        part = self.result[self._checked]
        return bool((part == self._expected.astype(part.dtype)).all())


class DenseTrial(_CheckedTrial):
    """With a `storage`, b is a packed weight of that type."""

    def __init__(
        self,
        dtype: Scalar,
        m: int,
        n: int,
        k: int,
        op: str,
        machine: Machine,
        storage: Scalar | None = None,
    ) -> None:
        stored = storage or dtype
        a = _ternary((m, k), dtype, 0) if op[0] == "N" else _ternary((k, m), dtype, 0).T
        b = _ternary((k, n), stored, 1) if op[1] == "N" else _ternary((n, k), stored, 1).T
        self.result, self._checked = aligned_empty((m, n), dtype_of(dtype)), _sample_indices(m)
        self._expected = np.einsum("mk,kn->mn", a[self._checked], b, dtype=float, casting="unsafe")
        self._arrays, self._dtypes = (a, b, self.result), (dtype, stored, dtype)
        self._machine, self._epilogue = machine, None if storage is None else Epilogue(None)

    def build(self, choice: Choice) -> tuple[object, RunCandidate]:
        a, b, c = (
            View(dtype, array.shape, tuple(s // array.itemsize for s in array.strides))
            for dtype, array in zip(self._dtypes, self._arrays, strict=True)
        )
        launch = DenseLaunch(a, b, c, self._machine, choice, self._epilogue)
        addresses = (array.ctypes.data for array in self._arrays)
        return (launch.kernel, launch.blocking), partial(launch.run, *addresses)


class SparseTrial(_CheckedTrial):
    """`product` is "forward", "input_grad" or "sampled", and `launcher` makes its launches."""

    def __init__(
        self, product: str, call: SparseCall, launcher: Callable[[SparseCall, Choice], SparseLaunch]
    ) -> None:
        layout = call.layout
        (outs, ins), (height, width) = layout.shape, layout.block
        # Rows as wide as whole blocks, with zeros past the edge, are easier to check.
        x = _ternary((call.rows, round_up(ins, width)), call.dtype, 0)
        y = _ternary((call.rows, round_up(outs, height)), call.dtype, 1)
        x[:, ins:] = y[:, outs:] = 0
        stored = call.dtype.widened if product == "sampled" else call.storage or call.dtype
        values = _ternary((layout.nnz, width, height), stored, 2)
        self._call = call._replace(
            inputs_stride=x.shape[1], outputs_stride=y.shape[1], gated=False, row_major=False
        )
        self._arrays, self._launcher = (x, values, y), launcher
        self._scales = np.ones(outs, np.float32)

        by_col, by_row = x.reshape(call.rows, -1, width), y.reshape(call.rows, -1, height)
        rows, cols = layout.block_rows, layout.block_cols
        self._checked = picked = _sample_indices(layout.nnz if product == "sampled" else call.rows)
        contract = partial(np.einsum, dtype=float, casting="unsafe")
        if product == "sampled":
            self.result = values
            self._expected = contract(
                "mbc,mbr->bcr", by_col[:, cols[picked]], by_row[:, rows[picked]]
            )
            return
        if product == "forward":
            self.result, places, sums = y[:, :outs], rows, np.zeros(by_row[picked].shape)
            terms = contract("mbc,bcr->mbr", by_col[picked][:, cols], values)
        else:
            self.result, places, sums = x[:, :ins], cols, np.zeros(by_col[picked].shape)
            terms = contract("mbr,bcr->mbc", by_row[picked][:, rows], values)
        np.add.at(sums, (slice(None), places), terms)  # type: ignore[arg-type]
        self._expected = sums.reshape(len(picked), -1)[:, : self.result.shape[1]]

    def build(self, choice: Choice) -> tuple[object, RunCandidate]:
        launch = self._launcher(self._call, choice)
        x, values, y = (array.ctypes.data for array in self._arrays)
        run = partial(launch.run, x, values, y, scales=self._scales.ctypes.data)
        return (launch.kernel, launch.blocking, launch.by_columns), run
