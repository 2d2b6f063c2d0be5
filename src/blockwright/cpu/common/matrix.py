"""A matrix in memory, and a range of its rows or columns, as a kernel sees them."""

from dataclasses import dataclass

from blockwright.jit.pointers import Pointer
from blockwright.jit.values import Index, Value


@dataclass(frozen=True)
class Matrix:
    """Rows of contiguous elements, `stride` apart."""

    start: Pointer
    stride: Index

    def at(self, row: Index, col: Index = 0) -> Pointer:
        return self.start + self.stride * row + col

    def from_(self, row: Index, col: Index = 0) -> "Matrix":
        return Matrix(self.at(row, col), self.stride)

    def where(self, condition: Value, otherwise: "Matrix") -> "Matrix":
        stride = condition.k.index(self.stride).where(condition, otherwise.stride)
        return Matrix(self.start.where(condition, otherwise.start), stride)


@dataclass(frozen=True)
class ListedRows:
    """Rows of contiguous elements, each at its own offset from `start`."""

    start: Pointer
    offsets: Pointer

    def at(self, row: Index, col: Index = 0) -> Pointer:
        return self.start + self.offsets[row] + col

    def from_(self, row: Index, col: Index = 0) -> "ListedRows":
        return ListedRows(self.start + col, self.offsets + row)


Rows = Matrix | ListedRows


@dataclass(frozen=True)
class Range:
    """The `index`th range of rows or columns: `count` of them from `first`, inside the matrix."""

    index: Value
    first: Value
    count: Value
