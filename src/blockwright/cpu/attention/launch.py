"""An attention kernel made ready to run.

Nothing here checks an operand. The caller vouches that the mask covers the queries and keys, that
no size is zero but the keys', and that each tensor is as its kernel describes.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from blockwright.core.integers import ceil_div
from blockwright.cpu.attention import tiles as rules
from blockwright.cpu.attention.arguments import (
    AttentionPlan,
    AttentionSpec,
    BiasArguments,
    CallArguments,
    Strided,
)
from blockwright.cpu.attention.backward import AttendGrad
from blockwright.cpu.attention.block_row import Q
from blockwright.cpu.attention.decode import Decode
from blockwright.cpu.attention.forward import Attend
from blockwright.cpu.attention.integer import IntegerAttend
from blockwright.cpu.attention.softmax import Softmax
from blockwright.cpu.attention.steps import ScoreBlocks, WeightedSum, WeightedSumTransposed
from blockwright.cpu.common.blocking import useful_threads
from blockwright.cpu.common.launch import Machine, lay_out_scratch
from blockwright.jit import scratch
from blockwright.jit.call import SCRATCH, Argument, Call, NamedAddress, runtime_arguments
from blockwright.jit.kernel import Kernel
from blockwright.jit.scalars import bf16
from blockwright.jit.target import Target
from blockwright.layout import Mask

_DROPOUT_STEPS = 2**31

_RowKernel = Attend | ScoreBlocks | WeightedSum | Softmax


def block_rows_touched(mask: Mask, q_offset: int, q_len: int) -> range:
    return range(q_offset // mask.block[0], ceil_div(q_offset + q_len, mask.block[0]))


class AttentionCall(NamedTuple):
    """All that stays the same from one step of decoding to the next, within a block row."""

    mask: Mask
    spec: AttentionSpec
    batch: int
    heads: int
    key_heads: int
    q_len: int
    rows: range
    scale: float
    softcap: float = 1.0
    dropout_p: float = 0.0
    batch_run: int = 1
    """As in `BiasArguments`."""

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def most_queries(self) -> int:
        return min(self.q_len, self.mask.block[0])

    def tile(self, machine: Machine) -> rules.AttentionTile:
        return rules.attention_tile(machine.target, self.spec.real, self.most_queries)

    def threads(self, machine: Machine) -> int:
        starts, features = self.mask._parts.row_starts, self.spec.head_dim + self.spec.value_size
        blocks = int(starts[self.rows.stop] - starts[self.rows.start])
        if self.mask.shape[:2] != (1, 1):
            blocks = ceil_div(self.mask.blocks_per_head * len(self.rows), self.mask.grid[0])
        # An exponential costs about as much as 16 products.
        weights = self.batch * self.heads * blocks * self.mask.block[1] * (features + 16)
        activations = self.batch * self.heads * self.q_len * features
        return useful_threads(weights, self.most_queries, activations, machine.threads)


class AttentionLaunch:
    """It can be run repeatedly, from any Python thread. Its kernel takes this many `tensors`."""

    def __init__(
        self,
        kernel: Kernel,
        call: AttentionCall,
        areas: Sequence[int],
        machine: Machine,
        *,
        tensors: int,
        tasks: int,
        share: int,
    ) -> None:
        mask, threads = call.mask, min(call.threads(machine), tasks)
        offsets, stride, self.scratch_bytes = lay_out_scratch(areas, call.spec.real, threads)
        plan = AttentionPlan[Argument](
            call.heads,
            call.group,
            call.q_len,
            call.rows.start,
            len(call.rows),
            share,
            *mask.block,
            mask.shape[1] * mask.grid[0] if mask.shape[0] > 1 else 0,
            mask.grid[0] if mask.shape[1] > 1 else 0,
            *mask._parts[2:],
            round(call.dropout_p * _DROPOUT_STEPS),
            float(call.scale),
            float(call.softcap),
            float(1 / (1 - call.dropout_p)) if call.dropout_p < 1 else 0.0,
            stride,
            len(offsets),
        )
        arguments = [*plan, *offsets, SCRATCH, *runtime_arguments(CallArguments)]
        arguments += [NamedAddress("sequences")] * bool(call.spec.unpadded)
        arguments += runtime_arguments(BiasArguments) * call.spec.has_bias_arguments
        for number in range(tensors):
            arguments += runtime_arguments(Strided, str(number))
        self.call = Call(machine.load_kernel(kernel, tasks, threads), arguments, self.scratch_bytes)
        self._pack, self._run, self.share = self.call.packer(), machine.pool.run, share

    def run(self, arguments: CallArguments[int], tensors: Sequence[int]) -> None:
        """`tensors` holds any `BiasArguments`, and then the fields of each one's `Strided`."""
        memory = scratch.borrow(self.scratch_bytes)
        self._run(self._pack(memory.address, *arguments, *tensors))

    def bind(
        self,
        arguments: CallArguments[Argument],
        tensors: Sequence[Strided[Any]],
        sequences: Argument = None,
        learned: BiasArguments[Argument] | None = None,
    ) -> Call:
        """The call for a program."""
        fields = {
            f"{name}{number}": value
            for number, tensor in enumerate(tensors)
            for name, value in tensor._asdict().items()
        }
        if sequences is not None:
            fields["sequences"] = sequences
        return self.call.bind(
            **arguments._asdict(), **fields, **learned._asdict() if learned else {}
        )


def _by_rows(
    kernel: _RowKernel, call: AttentionCall, machine: Machine, tensors: int
) -> AttentionLaunch:
    rows, heads = len(call.rows), call.batch * call.heads
    share = rules.rows_per_task(rows, heads, call.threads(machine), rounds=call.spec.rounds)
    areas, tasks = kernel.scratch(call.mask.block), heads * ceil_div(rows, share)
    return AttentionLaunch(kernel, call, areas, machine, tensors=tensors, tasks=tasks, share=share)


def _by_key_heads(
    kernel: AttendGrad | WeightedSumTransposed, call: AttentionCall, machine: Machine, tensors: int
) -> AttentionLaunch:
    key_heads, rows = call.batch // call.batch_run * call.key_heads, call.group * len(call.rows)
    parts = rules.parts_of_head(key_heads, rows, call.threads(machine))
    areas, tasks = kernel.scratch(call.mask.block), key_heads * parts
    return AttentionLaunch(kernel, call, areas, machine, tensors=tensors, tasks=tasks, share=parts)


def _with_dots(spec: AttentionSpec, target: Target) -> AttentionSpec:
    """Dot products serve bfloat16 operands and those that ask, where the target has them."""
    wants_dots = spec.dots or spec.dtype is bf16
    return replace(spec, dots=wants_dots and target.bfloat16_dot is not None)


def forward_kernel(
    spec: AttentionSpec, target: Target, q_len: int, block_row_queries: int
) -> Attend | Decode:
    if (
        spec.dropout
        or spec.bias
        or spec.block_bias
        or Q in spec.unpadded  # its count of queries is not fixed
        or q_len > rules.most_queries_decoded(target, spec.real)
    ):
        tile = rules.attention_tile(target, spec.real, block_row_queries)
        return Attend(_with_dots(spec, target), tile)
    return Decode(replace(spec, dots=False), rules.DecodeTile())


def backward_kernel(spec: AttentionSpec, target: Target, block_row_queries: int) -> AttendGrad:
    tile = rules.attention_tile(target, spec.real, block_row_queries)
    return AttendGrad(_with_dots(spec, target), tile)


def forward(call: AttentionCall, machine: Machine) -> AttentionLaunch:
    kernel = forward_kernel(call.spec, machine.target, call.q_len, call.most_queries)
    if isinstance(kernel, Attend):
        return _by_rows(
            kernel, call._replace(spec=kernel.spec), machine, tensors=5 + call.spec.bias
        )
    heads, sharing_heads = call.batch * call.heads, call.group if call.mask.shape[1] == 1 else 1
    share = rules.heads_per_task(sharing_heads, heads, call.threads(machine))
    areas, tasks = kernel.scratch(share * call.q_len), heads // share * len(call.rows)
    return AttentionLaunch(kernel, call, areas, machine, tensors=5, tasks=tasks, share=share)


def integer_forward(call: AttentionCall, keys: int, machine: Machine) -> AttentionLaunch:
    """Every query sees all the keys, of which there are at most `keys`."""
    heads, threads = call.batch * call.heads, call.threads(machine)
    parts = rules.parts_of_head(heads, len(call.rows), threads)
    kernel = IntegerAttend(call.spec, rules.integer_tile(machine.target), parts)
    share = rules.heads_in_a_run(call.batch, call.heads, threads) if parts == 1 else 1
    areas, tasks = kernel.scratch(keys), heads // share * parts
    return AttentionLaunch(kernel, call, areas, machine, tensors=4, tasks=tasks, share=share)


def backward(call: AttentionCall, machine: Machine) -> AttentionLaunch:
    kernel = backward_kernel(call.spec, machine.target, call.most_queries)
    return _by_key_heads(kernel, call, machine, tensors=10)


def score(call: AttentionCall, machine: Machine) -> AttentionLaunch:
    return _by_rows(ScoreBlocks(call.spec, call.tile(machine)), call, machine, tensors=3)


def softmax(call: AttentionCall, machine: Machine) -> AttentionLaunch:
    return _by_rows(Softmax(call.spec.dtype), call, machine, tensors=2)


def weighted_sum(call: AttentionCall, machine: Machine) -> AttentionLaunch:
    return _by_rows(WeightedSum(call.spec, call.tile(machine)), call, machine, tensors=3)


def weighted_sum_transposed(call: AttentionCall, machine: Machine) -> AttentionLaunch:
    kernel = WeightedSumTransposed(call.spec, call.tile(machine))
    return _by_key_heads(kernel, call, machine, tensors=3)
