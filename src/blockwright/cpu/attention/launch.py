"""Running the attention kernels.

Nothing here checks an operand. The caller vouches that the mask covers the `Call`, that no size is
zero but `kv_len`, and that each tensor is as its kernel describes.
"""

import struct
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from blockwright.cpu.attention.backward import AttendGrad
from blockwright.cpu.attention.decode import Decode
from blockwright.cpu.attention.forward import Attend
from blockwright.cpu.attention.job import Form, Plan, Strided
from blockwright.cpu.attention.softmax import Softmax
from blockwright.cpu.attention.steps import Mix, MixTransposed, Score
from blockwright.cpu.launch import Machine, lay_out_scratch, pack_call
from blockwright.jit import kernel, scratch
from blockwright.jit.target import Target
from blockwright.layout import Mask
from blockwright.layout.geometry import ceil_div
from blockwright.tuning import attention as rules
from blockwright.tuning.blocking import useful_threads

_DROPOUT_STEPS = 2**31


class Call(NamedTuple):
    mask: Mask
    form: Form
    batch: int
    heads: int
    key_heads: int
    q_len: int
    kv_len: int
    scale: float
    q_offset: int = 0
    kv_offset: int = 0
    softcap: float = 1.0
    dropout_p: float = 0.0
    seed: int = 0
    key_mask: int = 0
    """An address, as is `slopes`."""
    slopes: int = 0

    @property
    def first_row(self) -> int:
        return self.q_offset // self.mask.block[0]

    @property
    def rows(self) -> int:
        return ceil_div(self.q_offset + self.q_len, self.mask.block[0]) - self.first_row

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def most_queries(self) -> int:
        return min(self.q_len, self.mask.block[0])

    def tile(self, machine: Machine) -> rules.AttentionTile:
        return rules.attention_tile(machine.target, self.form.real, self.most_queries)

    def threads(self, machine: Machine) -> int:
        starts, features = self.mask._parts.row_starts, self.form.head_size + self.form.value_size
        blocks = int(starts[self.first_row + self.rows] - starts[self.first_row])
        if self.mask.shape[:2] != (1, 1):
            blocks = ceil_div(self.mask.blocks_per_head * self.rows, self.mask.grid[0])
        # An exponential costs about as much as 16 products.
        weights = self.batch * self.heads * blocks * self.mask.block[1] * (features + 16)
        activations = self.batch * self.heads * self.q_len * features
        return useful_threads(weights, self.most_queries, activations, machine.threads)


def _bits_of(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def _tables(mask: Mask) -> tuple[int, ...]:
    if _tables not in mask._derived:
        mask._derived[_tables] = tuple(array.ctypes.data for array in mask._parts[2:])
    return mask._derived[_tables]  # type: ignore[no-any-return]


def _run(
    code: kernel.Kernel,
    call: Call,
    tensors: Sequence[Strided[int]],
    areas: Sequence[int],
    machine: Machine,
    *,
    tasks: int,
    share: int,
    threads: int,
) -> None:
    mask, threads = call.mask, min(threads, tasks)
    offsets, stride, size = lay_out_scratch(areas, call.form.real, threads)
    room = scratch.borrow(size)
    row_starts, block_cols, patterns, bits = _tables(mask)
    plan = Plan(
        call.heads,
        call.group,
        call.q_len,
        call.kv_len,
        call.q_offset,
        call.kv_offset,
        call.first_row,
        call.rows,
        share,
        *mask.block,
        mask.shape[1] * mask.grid[0] if mask.shape[0] > 1 else 0,
        mask.grid[0] if mask.shape[1] > 1 else 0,
        row_starts,
        block_cols,
        patterns,
        bits,
        call.key_mask,
        call.slopes,
        call.seed,
        round(call.dropout_p * _DROPOUT_STEPS),
        _bits_of(call.scale),
        _bits_of(call.softcap),
        _bits_of(1 / (1 - call.dropout_p) if call.dropout_p < 1 else 0),
        room.address,
        stride,
    )
    fields = (*plan, *chain.from_iterable(tensors), *offsets)
    machine.pool.run(pack_call(code, machine, tasks, threads, fields))


def _run_by_rows(
    code: kernel.Kernel,
    call: Call,
    tensors: Sequence[Strided[int]],
    areas: Sequence[int],
    machine: Machine,
) -> None:
    threads, heads = call.threads(machine), call.batch * call.heads
    share = rules.rows_per_task(call.rows, heads, threads)
    tasks = heads * ceil_div(call.rows, share)
    _run(code, call, tensors, areas, machine, tasks=tasks, share=share, threads=threads)


def forward_kernel(form: Form, target: Target, q_len: int, in_a_row: int) -> Attend | Decode:
    if form.dropout or q_len > rules.most_queries_decoded(target, form.real):
        return Attend(form, rules.attention_tile(target, form.real, in_a_row))
    return Decode(form, rules.DecodeTile())


def forward(call: Call, tensors: Sequence[Strided[int]], machine: Machine) -> None:
    code = forward_kernel(call.form, machine.target, call.q_len, call.most_queries)
    if isinstance(code, Attend):
        _run_by_rows(code, call, tensors, code.scratch(call.mask.block), machine)
        return
    threads, heads = call.threads(machine), call.batch * call.heads
    share = rules.heads_per_task(call.group if call.mask.shape[1] == 1 else 1, heads, threads)
    areas, tasks = code.scratch(share * call.q_len), heads // share * call.rows
    _run(code, call, tensors, areas, machine, tasks=tasks, share=share, threads=threads)


def gradient_parts(call: Call, machine: Machine) -> int:
    key_heads, rows = call.batch * call.key_heads, call.group * call.rows
    return rules.gradient_parts(key_heads, rows, call.threads(machine))


def _run_by_key_heads(
    code: AttendGrad | MixTransposed,
    call: Call,
    tensors: Sequence[Strided[int]],
    parts: int,
    machine: Machine,
) -> None:
    areas, tasks = code.scratch(call.mask.block), call.batch * call.key_heads * parts
    threads = call.threads(machine)
    _run(code, call, tensors, areas, machine, tasks=tasks, share=parts, threads=threads)


def backward(call: Call, tensors: Sequence[Strided[int]], parts: int, machine: Machine) -> None:
    _run_by_key_heads(AttendGrad(call.form, call.tile(machine)), call, tensors, parts, machine)


def score(call: Call, tensors: Sequence[Strided[int]], machine: Machine) -> None:
    code = Score(call.form, call.tile(machine))
    _run_by_rows(code, call, tensors, code.scratch(call.mask.block), machine)


def softmax(call: Call, tensors: Sequence[Strided[int]], machine: Machine) -> None:
    _run_by_rows(Softmax(call.form.dtype), call, tensors, (), machine)


def mix(call: Call, tensors: Sequence[Strided[int]], machine: Machine) -> None:
    code = Mix(call.form, call.tile(machine))
    _run_by_rows(code, call, tensors, code.scratch(call.mask.block), machine)


def mix_transposed(
    call: Call, tensors: Sequence[Strided[int]], parts: int, machine: Machine
) -> None:
    _run_by_key_heads(MixTransposed(call.form, call.tile(machine)), call, tensors, parts, machine)
