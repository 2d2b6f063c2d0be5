"""Products on made-up operands, for the tuner to time and check.

For a shape class the operands are -1, 0 and 1, so that every order of summing gives the same bits.
Part of the first result is checked against float64, and every later one must equal it everywhere.
The machine search may not change the order, so its operands are floats that would show a change.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from blockwright.core.integers import round_up
from blockwright.cpu.common.dtypes import aligned_empty, dtype_of
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.common.view import View
from blockwright.cpu.dense.launch import DenseLaunch, Epilogue
from blockwright.cpu.integer import launch as integer_launch
from blockwright.cpu.sparse.launch import SparseCall, SparseLaunch
from blockwright.jit.call import Call
from blockwright.jit.scalars import Scalar, f32
from blockwright.jit.target import Target
from blockwright.tuning.choice import RULE, Choice
from blockwright.tuning.search import RunCandidate
from blockwright.weights.int8_dot import WORD
from blockwright.weights.table import INT8_DOT

_CHECKED = 4  # rows, or blocks, worked out in float64

Draw = Callable[[tuple[int, ...], Scalar, int], np.ndarray]
"""Makes an operand of a shape and type, from a seed."""


def _ternary(shape: tuple[int, ...], scalar: Scalar, seed: int) -> np.ndarray:
    array = aligned_empty(shape, dtype_of(scalar))
    array[...] = np.random.default_rng(seed).integers(-1, 2, shape, np.int8)
    return array


def normal(shape: tuple[int, ...], scalar: Scalar, seed: int) -> np.ndarray:
    array = aligned_empty(shape, dtype_of(scalar))
    array[...] = np.random.default_rng(seed).standard_normal(shape, np.float32)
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
        draw: Draw = _ternary,
    ) -> None:
        stored = storage or dtype
        a = draw((m, k), dtype, 0) if op[0] == "N" else draw((k, m), dtype, 0).T
        b = draw((k, n), stored, 1) if op[1] == "N" else draw((n, k), stored, 1).T
        self.result, self._checked = aligned_empty((m, n), dtype_of(dtype)), _sample_indices(m)
        self._expected = np.einsum("mk,kn->mn", a[self._checked], b, dtype=float, casting="unsafe")
        self._arrays, self._dtypes = (a, b, self.result), (dtype, stored, dtype)
        self._machine, self._epilogue = machine, None if storage is None else Epilogue(None)

    def build(self, choice: Choice) -> tuple[object, RunCandidate]:
        a, b, c = (
            View(dtype, array.shape, tuple(s // array.itemsize for s in array.strides))
            for dtype, array in zip(self._dtypes, self._arrays, strict=True)
        )
        launch = DenseLaunch(a, b, c, self._machine.as_chosen(choice), choice, self._epilogue)
        addresses = (array.ctypes.data for array in self._arrays)
        return (launch.kernel, launch.blocking), partial(launch.run, *addresses)


class SparseTrial(_CheckedTrial):
    """`product` is "forward", "input_grad" or "sampled", and `launcher` makes its launches."""

    def __init__(
        self,
        product: str,
        call: SparseCall,
        launcher: Callable[[SparseCall, Choice], SparseLaunch],
        draw: Draw = _ternary,
    ) -> None:
        layout = call.layout
        (outs, ins), (height, width) = layout.shape, layout.block
        # Rows as wide as whole blocks, with zeros past the edge, are easier to check.
        x = draw((call.rows, round_up(ins, width)), call.dtype, 0)
        y = draw((call.rows, round_up(outs, height)), call.dtype, 1)
        x[:, ins:] = y[:, outs:] = 0
        stored = call.dtype.widened if product == "sampled" else call.storage or call.dtype
        values = draw((layout.nnz, width, height), stored, 2)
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


class IntegerTrial:
    """A product of int8 weights and quantised activations."""

    def __init__(self, call: SparseCall, machine: Machine) -> None:
        layout = call.layout
        (outs, ins), (height, width) = layout.shape, layout.block
        self._values = aligned_empty((layout.nnz, width // WORD, height * WORD), np.dtype(np.int8))
        self._values[...] = np.random.default_rng(2).integers(
            -127, 128, self._values.shape, np.int8
        )
        self._sums = INT8_DOT.sum_outputs(self._values, layout)
        self._x, self._scales = normal((call.rows, ins), f32, 0), normal((outs,), f32, 1)
        self.result = aligned_empty((call.rows, outs), dtype_of(f32))
        self._call, self._machine = call, machine
        self._calls: list[Call] = []  # which own the scratch and the tables

    def build(self, choice: Choice) -> tuple[object, RunCandidate]:
        call = integer_launch.forward(self._call, None, self._machine.as_chosen(choice), self._sums)
        call = call.bind(
            scratch=aligned_empty((call.scratch_bytes,), np.dtype(np.uint8)),
            inputs=self._x,
            values=self._values,
            outputs=self.result,
            scales=self._scales,
            bias=None,
            gate=None,
            residual=None,
        )
        self._calls.append(call)
        return call.header.kernel, partial(self._machine.pool.run, call.packer()())


class ProductTrial(Protocol):
    result: np.ndarray

    def build(self, choice: Choice) -> tuple[object, RunCandidate]: ...


class SameBitsTrial:
    """Several products, run in turn. A candidate is right if it gives the very bits of the rule."""

    def __init__(self, products: Sequence[ProductTrial], target: Target) -> None:
        self._products, self._target = products, target
        self._wanted = self._bits(self.build(RULE)[1])

    def build(self, choice: Choice) -> tuple[object, RunCandidate]:
        built = [product.build(choice._replace(keeps_order=True)) for product in self._products]
        target = self._target if choice.core == "rule" else self._target.with_core(choice.core)
        # That also decides how panels are copied, which no tile shows.
        identity = [identity for identity, _ in built], target.waits_for_loads
        return identity, lambda: [run() for _, run in built]

    def is_right(self, run: RunCandidate) -> bool:
        return self._bits(run) == self._wanted

    def _bits(self, run: RunCandidate) -> list[bytes]:
        for product in self._products:
            product.result.fill(np.nan)
        run()
        return [product.result.tobytes() for product in self._products]
