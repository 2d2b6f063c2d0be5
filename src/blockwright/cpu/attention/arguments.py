"""The arguments that the attention kernels take, and the walk over a mask that they share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from blockwright.core.integers import round_up
from blockwright.cpu.attention.words import pair_features
from blockwright.cpu.common import panels
from blockwright.cpu.common.bfloat16 import PAIR
from blockwright.cpu.common.matrix import Matrix
from blockwright.cpu.common.sequences import SequenceRecord
from blockwright.jit.builder import Builder
from blockwright.jit.call import Double, Field, Ptr, add_task_parameters, decode_double, read_record
from blockwright.jit.pointers import CACHE_LINE, Pointer
from blockwright.jit.scalars import Scalar, f32, i8, i32, i64
from blockwright.jit.values import Index, Value

MAX_HEAD_SIZE = 256
_OPTIONS = (
    *("alibi", "softcap", "dropout", "bias", "unpadded", "dots"),
    *("distance_bias", "block_bias", "bias_grad", "slopes_grad"),
)
BIAS_MARGIN = 32
"""How often a table by distance repeats each of its ends, so that it is read in whole chunks."""

Count = TypeVar("Count", int, Value)


@dataclass(frozen=True)
class AttentionSpec:
    """What a kernel knows of a call. The mask, its block and the lengths are not part of it."""

    dtype: Scalar
    head_dim: int
    value_size: int
    alibi: bool = False
    softcap: bool = False
    dropout: bool = False
    bias: bool = False
    """A tensor of [key][query] is added to the scores. Only the forward kernel takes one."""
    unpadded: tuple[int, ...] = ()
    """The numbers of the tensors that hold all sequences' tokens end to end, in a forward pass.

    Their batch stride is that of one token. Each sum is then taken in order, so that a sequence's
    result does not depend on the tile.
    """
    dots: bool = False
    """`Attend` or `AttendGrad` multiplies with the target's bfloat16 dot product."""
    distance_bias: bool = False
    block_bias: bool = False
    """The two kinds of learned bias, which `BiasArguments` describes."""
    bias_grad: bool = False
    slopes_grad: bool = False

    @property
    def has_bias_arguments(self) -> bool:
        return self.distance_bias or self.block_bias or self.slopes_grad

    @property
    def rounds(self) -> bool:
        """Whether float32 operands are rounded to bfloat16, which only a forward pass can do."""
        return self.dots and self.dtype is f32

    @property
    def terms(self) -> int:
        """How many terms of a sum one step takes."""
        return PAIR if self.dots else 1

    def depth(self, terms: Count) -> Count:
        """The steps of a sum of this many terms."""
        return (terms + (PAIR - 1)) // PAIR if self.dots else terms

    def steps(self, first: Value, end: Value) -> tuple[Value, Value]:
        """The range of steps that holds this range of terms."""
        return first // PAIR if self.dots else first, self.depth(end)

    @property
    def real(self) -> Scalar:
        return self.dtype.widened

    def padded_size(self, size: int) -> int:
        return padded_size(size, self.real)

    @property
    def name(self) -> str:
        options = [name for name in _OPTIONS if getattr(self, name)]
        return "_".join([f"{self.dtype}_{self.head_dim}x{self.value_size}", *options])


class AttentionPlan(NamedTuple, Generic[Field]):
    heads: Field
    group: Field
    """The heads that share one head of keys."""
    q_len: Field
    first_row: Field
    rows: Field
    """The block rows that the queries meet."""
    share: Field
    """How the work is cut into tasks. Each kernel says what it means."""
    block_queries: Field
    block_keys: Field
    batch_step: Field
    """From one batch item's block rows to the next's: zero if the mask is shared."""
    head_step: Field
    row_starts: Ptr[Field]
    block_cols: Ptr[Field]
    patterns: Ptr[Field]
    bits: Ptr[Field]
    drop_below: Field
    """A weight is dropped if its random 31 bits are less."""
    scale: Double[Field]
    softcap: Double[Field]
    kept_scale: Double[Field]
    scratch_stride: Field
    areas: Field


class CallArguments(NamedTuple, Generic[Field]):
    """The arguments that change from call to call."""

    kv_len: Field
    q_offset: Field
    """The mask's row for the first query."""
    kv_offset: Field
    key_mask: Ptr[Field]
    """Null, or a byte for each [batch, key]."""
    slopes: Ptr[Field]
    """[batch, heads]"""
    seed: Field


class BiasArguments(NamedTuple, Generic[Field]):
    """All their arrays are in the type of the arithmetic. Gradients are added to theirs."""

    bias: Ptr[Field]
    """For one head: a table by query less key, with its margins, or [block][key][query]."""
    bias_batch: Field
    bias_head: Field
    bias_size: Field
    """The elements for one head."""
    bias_grad: Ptr[Field]
    """A table for each [batch x share, head], or the blocks of each [batch / batch_run, head]."""
    slopes_grad: Ptr[Field]
    """[batch x share, head, BIAS_MARGIN], still to be summed."""
    batch_run: Field
    """How many batch items a task of the backward pass takes in turn."""


class Strided(NamedTuple, Generic[Field]):
    """[batch, heads, rows, features], with contiguous features. Strides count elements."""

    address: Ptr[Field]
    batch: Field
    head: Field
    row: Field


class Head(NamedTuple):
    batch: Value
    number: Value


@dataclass(frozen=True)
class Queries:
    """A run of the queries in one block row."""

    first: Value
    count: Value
    in_block: Value
    position: Value
    """In the mask."""

    def part(self, start: Index, most: int) -> "Queries":
        count = (self.count - start).at_most(most)
        return Queries(self.first + start, count, self.in_block + start, self.position + start)


@dataclass(frozen=True)
class Keys:
    """The keys in one present block."""

    first: Value
    count: Value
    in_block: Value
    position: Value
    number: Value
    """Among the mask's blocks."""
    pattern: Value
    is_kept: Matrix
    """A byte for each key, which is zero for padding."""
    has_padding: Value
    next_first: Value


class AttentionContext:
    """One task, as its kernel sees it.

    The arguments are a `AttentionPlan`, the offsets of the scratch areas, the scratch's address,
    the `CallArguments`, and a `Strided` for each tensor. If any is unpadded, the address of a
    `SequenceRecord` for each batch item comes before those, and so do any `BiasArguments`.
    """

    def __init__(self, k: Builder, spec: AttentionSpec) -> None:
        self.k, self.spec = k, spec
        arguments, self.task, member = add_task_parameters(k)
        self.plan: AttentionPlan[Value] = read_record(AttentionPlan, arguments)
        self._offsets: Pointer = arguments + len(AttentionPlan._fields)
        rest = self._offsets + self.plan.areas
        self._scratch: Pointer = Pointer(rest[0], i8) + member * self.plan.scratch_stride
        self.call: CallArguments[Value] = read_record(CallArguments, rest + 1)
        self._tensors = rest + (1 + len(CallArguments._fields))
        if spec.unpadded:
            self._sequences, self._tensors = Pointer(self._tensors[0], i64), self._tensors + 1
        if spec.has_bias_arguments:
            self.learned: BiasArguments[Value] = read_record(BiasArguments, self._tensors)
            self._tensors += len(BiasArguments._fields)
        self.ones = k.array(i64, 1)
        self.ones[0] = -1

    def enter(self, number: Value) -> Head:
        """The head that this task works on. From here on, the lengths are its sequence's."""
        head = self.head(number)
        if self.spec.unpadded:
            sequence = read_record(SequenceRecord[Value], self._sequences, head.batch)
            self._first_token, self.call = sequence.first, self.call._replace(kv_len=sequence.real)
            if 0 in self.spec.unpadded:
                block = self.plan.block_queries
                rows = (sequence.computed + block - 1) // block
                self.plan = self.plan._replace(q_len=sequence.computed, rows=rows)
        return head

    def area(self, number: int) -> Pointer:
        return (self._scratch + self._offsets[number]).to(self.spec.real)

    def matrix(self, number: int, head: Head, element: Scalar | None = None) -> Matrix:
        """One head of a tensor."""
        tensor: Strided[Value] = read_record(Strided, self._tensors + number * len(Strided._fields))
        start = Pointer(tensor.address, element or self.spec.dtype)
        batch = self._first_token if number in self.spec.unpadded else head.batch
        return Matrix(start + (batch * tensor.batch + head.number * tensor.head), tensor.row)

    def head(self, number: Value) -> Head:
        return Head(number // self.plan.heads, number % self.plan.heads)

    def key_head(self, head: Head) -> Head:
        return Head(head.batch, head.number // self.plan.group)

    def scale(self) -> Value:
        return decode_double(self.plan.scale, self.spec.real)

    def queries(self, row: Value) -> Queries:
        plan, q_offset = self.plan, self.call.q_offset
        top = (plan.first_row + row) * plan.block_queries
        start = top.at_least(q_offset)
        end = (top + plan.block_queries).at_most(q_offset + plan.q_len)
        return Queries(start - q_offset, end - start, start - top, start)

    @contextmanager
    def row_tasks(self) -> Iterator[tuple[Head, Value]]:
        """For tasks of `share` block rows each. The last rows, often the longest, come first."""
        parts = (self.plan.rows + self.plan.share - 1) // self.plan.share
        head, plan = self.enter(self.task // parts), self.plan
        first = self.task % parts * plan.share
        with self.k.loop((first + plan.share).at_most(plan.rows), start=first, name="row") as row:
            yield head, plan.rows - 1 - row

    @contextmanager
    def key_head_tasks(self, *sums: int) -> Iterator[tuple[Head, Value, list[Matrix]]]:
        """For tasks that are each one of `share` parts of the block rows that use one key head.

        A task owns its part of the tensors `sums`, and they start as zeros. They are
        [batch * share, key heads, keys, `padded_size`], in the type of the arithmetic.
        """
        k, plan, real = self.k, self.plan, self.spec.real
        part, key_heads = self.task % plan.share, plan.heads // plan.group
        run, key_head = self.task // plan.share // key_heads, self.task // plan.share % key_heads
        items: AbstractContextManager[Value] = nullcontext(run)
        if self.spec.block_bias:
            items = k.loop((run + 1) * self.learned.batch_run, start=run * self.learned.batch_run)
        with items as batch:
            parts = [self.matrix(i, Head(batch * plan.share + part, key_head), real) for i in sums]
            for matrix in parts:
                panels.clear(
                    k, matrix.start, self.call.kv_len * matrix.stride, k.target.lanes(real)
                )
            # Parts take rows in turn, since neighbouring rows are alike in length.
            with k.loop(plan.group * plan.rows, start=part, step=plan.share, name="row") as index:
                head = Head(batch, key_head * plan.group + index // plan.rows)
                yield head, index % plan.rows, parts

    def row_start(self, head: Head, row: Index) -> Value:
        """The first block of one of the mask's block rows."""
        plan, row_starts = self.plan, Pointer(self.plan.row_starts, i32)
        return row_starts[head.batch * plan.batch_step + head.number * plan.head_step + row]

    @contextmanager
    def key_blocks(self, head: Head, row: Value) -> Iterator[Keys]:
        k, plan, cols = self.k, self.plan, Pointer(self.plan.block_cols, i32)
        start, end = (self.row_start(head, plan.first_row + row + i) for i in (0, 1))
        kv_len, _, kv_offset, key_mask, *_ = self.call
        with k.loop(end, start=start, name="block") as index:
            left = cols[index] * plan.block_keys
            position = left.at_least(kv_offset)
            count = (left + plan.block_keys).at_most(kv_offset + kv_len) - position
            with k.when(count > 0, likely=True):
                first, is_given = position - kv_offset, ~key_mask.equals(0)
                flags = Pointer(key_mask, i8) + (head.batch * kv_len + first)
                is_kept = Matrix(flags, 1).where(is_given, Matrix(self.ones.to(i8), 0))
                has_padding = k.variable(count < 0)
                with k.when(is_given), k.loop(count, name="padding") as key:
                    has_padding.set(has_padding | flags[key].equals(0))
                yield Keys(
                    first,
                    count,
                    position - left,
                    position,
                    index,
                    Pointer(plan.patterns, i32)[index],
                    is_kept,
                    has_padding.get(),
                    cols[(index + 1).at_most(end - 1)] * plan.block_keys - kv_offset,
                )

    def stored_block(self, number: int, head: Head, keys: Keys, start: Value) -> Matrix:
        """[key][query] from this query on, in a tensor whose rows are blocks."""
        block = self.matrix(number, head).at(keys.number - self.row_start(head, 0), start)
        return Matrix(block, self.plan.block_queries)

    def stage_block(self, source: Matrix, keys: Keys, size: int, scratch: Pointer) -> Matrix:
        """The block's keys or values, contiguous and in the type of the arithmetic, or in words.

        A copy spares the cache from rows 4 KiB apart, and turns padding, even NaN, into zeros.
        """
        k, rows = self.k, source.from_(keys.first)
        if self.spec.dots:
            words = pair_features(rows, keys.count, size, scratch)
            self._clear_padding(keys, scratch, self.spec.depth(size))
            return words
        in_place = k.index(source.stride).equals(size) & ~keys.has_padding
        if self.spec.dtype is not self.spec.real:
            in_place = keys.count < 0
        lanes = k.target.lanes(self.spec.real)
        with k.when(~in_place):
            with k.loop(keys.count, name="stage") as key:
                for first in range(0, size, lanes):
                    piece = rows.at(key, first).load_first(size - first, lanes)
                    (scratch + (key * size + first)).store(piece)
            self._clear_padding(keys, scratch, size)
        return Matrix(rows.start.to(self.spec.real).where(in_place, scratch), size)

    def _clear_padding(self, keys: Keys, rows: Pointer, size: int) -> None:
        k = self.k
        padding = k.loop(keys.count.where(keys.has_padding, 0), name="padding")
        with padding as key, k.when(keys.is_kept.at(key).load().equals(0)):
            (rows + key * size).store(k.constant(0, self.spec.real, size))


def padded_size(size: int, real: Scalar) -> int:
    """The elements for a row of features in whole vectors of any target."""
    return round_up(size, CACHE_LINE // real.size)
