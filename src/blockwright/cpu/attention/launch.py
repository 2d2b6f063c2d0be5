"""An attention kernel made ready to run.

Nothing here checks an operand. The caller vouches that the mask covers the queries and keys, that
no size is zero but the keys', and that each tensor is as its kernel describes.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from blockwright.core.integers import ceil_div
from blockwright.cpu.attention import tiles as rules
from blockwright.cpu.attention.arguments import AttentionSpec, CallArguments, Plan
from blockwright.cpu.attention.backward import AttendGrad
from blockwright.cpu.attention.decode import Decode
from blockwright.cpu.attention.forward import Attend
from blockwright.cpu.attention.softmax import Softmax
from blockwright.cpu.attention.steps import Mix, MixTransposed, Score
from blockwright.cpu.common.blocking import useful_threads
from blockwright.cpu.common.launch import Machine, lay_out_scratch, pack_call
from blockwright.jit import kernel, scratch
from blockwright.jit.target import Target
from blockwright.layout import Mask

_DROPOUT_STEPS = 2**31


def block_rows_touched(mask: Mask, q_offset: int, q_len: int) -> range:
    return range(q_offset // mask.block[0], ceil_div(q_offset + q_len, mask.block[0]))


class AttentionCall(NamedTuple):
    """All that stays the same from one step of decoding to the next, within a block row."""

    mask: Mask
    form: AttentionSpec
    batch: int
    heads: int
    key_heads: int
    q_len: int
    rows: range
    scale: float
    softcap: float = 1.0
    dropout_p: float = 0.0

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def most_queries(self) -> int:
        return min(self.q_len, self.mask.block[0])

    def tile(self, machine: Machine) -> rules.AttentionTile:
        return rules.attention_tile(machine.target, self.form.real, self.most_queries)

    def threads(self, machine: Machine) -> int:
        starts, features = self.mask._parts.row_starts, self.form.head_dim + self.form.value_size
        blocks = int(starts[self.rows.stop] - starts[self.rows.start])
        if self.mask.shape[:2] != (1, 1):
            blocks = ceil_div(self.mask.blocks_per_head * len(self.rows), self.mask.grid[0])
        # An exponential costs about as much as 16 products.
        weights = self.batch * self.heads * blocks * self.mask.block[1] * (features + 16)
        activations = self.batch * self.heads * self.q_len * features
        return useful_threads(weights, self.most_queries, activations, machine.threads)


def _bits_of(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


class AttentionLaunch:
    """It can be run again and again, from any Python thread, while its mask lives."""

    def __init__(
        self,
        code: kernel.Kernel,
        call: AttentionCall,
        areas: Sequence[int],
        machine: Machine,
        *,
        tasks: int,
        share: int,
    ) -> None:
        mask, threads = call.mask, min(call.threads(machine), tasks)
        offsets, stride, self.scratch_bytes = lay_out_scratch(areas, call.form.real, threads)
        row_starts, block_cols, patterns, bits = (array.ctypes.data for array in mask._parts[2:])
        plan = Plan(
            call.heads,
            call.group,
            call.q_len,
            call.rows.start,
            len(call.rows),
            share,
            *mask.block,
            mask.shape[1] * mask.grid[0] if mask.shape[0] > 1 else 0,
            mask.grid[0] if mask.shape[1] > 1 else 0,
            row_starts,
            block_cols,
            patterns,
            bits,
            round(call.dropout_p * _DROPOUT_STEPS),
            _bits_of(call.scale),
            _bits_of(call.softcap),
            _bits_of(1 / (1 - call.dropout_p) if call.dropout_p < 1 else 0),
            stride,
            len(offsets),
        )
        self.fixed = pack_call(code, machine, tasks, threads, (*plan, *offsets))
        self._run, self.share = machine.pool.run, share

    def run(self, moment: CallArguments[int], tensors: Sequence[int]) -> None:
        """`tensors` holds the fields of each one's `Strided`."""
        room = scratch.borrow(self.scratch_bytes)
        kind = f"{1 + len(moment) + len(tensors)}q"
        self._run(self.fixed + struct.pack(kind, room.address, *moment, *tensors))


def _by_rows(
    code: Attend | Score | Mix | Softmax, call: AttentionCall, machine: Machine
) -> AttentionLaunch:
    rows, heads = len(call.rows), call.batch * call.heads
    share = rules.rows_per_task(rows, heads, call.threads(machine))
    areas, tasks = code.scratch(call.mask.block), heads * ceil_div(rows, share)
    return AttentionLaunch(code, call, areas, machine, tasks=tasks, share=share)


def _by_key_heads(
    code: AttendGrad | MixTransposed, call: AttentionCall, machine: Machine
) -> AttentionLaunch:
    key_heads, rows = call.batch * call.key_heads, call.group * len(call.rows)
    parts = rules.gradient_parts(key_heads, rows, call.threads(machine))
    areas = code.scratch(call.mask.block)
    return AttentionLaunch(code, call, areas, machine, tasks=key_heads * parts, share=parts)


def forward_kernel(
    form: AttentionSpec, target: Target, q_len: int, in_a_row: int
) -> Attend | Decode:
    if form.dropout or form.bias or q_len > rules.most_queries_decoded(target, form.real):
        return Attend(form, rules.attention_tile(target, form.real, in_a_row))
    return Decode(form, rules.DecodeTile())


def forward(call: AttentionCall, machine: Machine) -> AttentionLaunch:
    code = forward_kernel(call.form, machine.target, call.q_len, call.most_queries)
    if isinstance(code, Attend):
        return _by_rows(code, call, machine)
    heads, alike = call.batch * call.heads, call.group if call.mask.shape[1] == 1 else 1
    share = rules.heads_per_task(alike, heads, call.threads(machine))
    areas, tasks = code.scratch(share * call.q_len), heads // share * len(call.rows)
    return AttentionLaunch(code, call, areas, machine, tasks=tasks, share=share)


def backward(call: AttentionCall, machine: Machine) -> AttentionLaunch:
    return _by_key_heads(AttendGrad(call.form, call.tile(machine)), call, machine)


def score(call: AttentionCall, machine: Machine) -> AttentionLaunch:
    return _by_rows(Score(call.form, call.tile(machine)), call, machine)


def softmax(call: AttentionCall, machine: Machine) -> AttentionLaunch:
    return _by_rows(Softmax(call.form.dtype), call, machine)


def weighted_sum(call: AttentionCall, machine: Machine) -> AttentionLaunch:
    return _by_rows(Mix(call.form, call.tile(machine)), call, machine)


def weighted_sum_transposed(call: AttentionCall, machine: Machine) -> AttentionLaunch:
    return _by_key_heads(MixTransposed(call.form, call.tile(machine)), call, machine)
