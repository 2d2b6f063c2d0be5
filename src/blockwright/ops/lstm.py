"""An LSTM's gates: fused where that is possible, and otherwise composed of PyTorch's operators."""

from typing import Any

import torch
from torch import Tensor

from blockwright.cpu.fused import lstm
from blockwright.ops import machine
from blockwright.ops.checks import SCALARS
from blockwright.ops.eager import is_unobserved
from blockwright.ops.on_cpu import address, reach


def refuse_second_derivatives(*_: object) -> None:
    """Call it in a backward pass whose result could not be differentiated rightly."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "Blockwright's LSTMs and Reused have no second derivative, so create_graph=True "
            "cannot pass through them; call the sparse layers yourself at each step"
        )


def _composed(first: Tensor, second: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    enter, keep, update, show = (first + second).chunk(4, 1)
    cell = keep.sigmoid() * cell + enter.sigmoid() * update.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _run(code: Any, given: tuple[Tensor, ...], *results: Tensor) -> None:
    for own in given:
        address(own, reach(own))
    tensors = *(own.resolve_neg().contiguous() for own in given), *results
    cell, addresses = results[-1], [own.data_ptr() for own in tensors]
    lstm.run(code(SCALARS[cell.dtype]), machine.current(), len(cell), cell.shape[1], addresses)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        gates, output, new_cell = (own.new_empty(own.shape) for own in (first, cell, cell))
        _run(lstm.Gates, (first, second, cell), gates, output, new_cell)
        ctx.save_for_backward(gates, cell, new_cell)
        return output, new_cell

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_new_cell: Tensor) -> tuple[Tensor, ...]:
        refuse_second_derivatives()
        gates, cell, new_cell = ctx.saved_tensors
        d_gates, d_cell = gates.new_empty(gates.shape), cell.new_empty(cell.shape)
        _run(lstm.GatesGrad, (d_output, d_new_cell, gates, cell, new_cell), d_gates, d_cell)
        return d_gates, d_gates, d_cell


def gates(first: Tensor, second: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the new cell, from two terms of the gates, each [rows, 4 x width]."""
    is_plain = not torch.compiler.is_compiling() and is_unobserved()
    if (
        is_plain
        and cell.dim() == 2
        and all(
            type(own) is Tensor
            and (own.dtype, own.device) == (cell.dtype, cell.device)
            and own.shape == (len(cell), cell.shape[1] * count)
            for own, count in ((first, 4), (second, 4), (cell, 1))
        )
    ):
        if cell.is_cuda:
            return torch.ops.aten._thnn_fused_lstm_cell(first, second, cell)[:2]  # type: ignore[no-any-return]
        if cell.is_cpu and cell.dtype in (torch.float32, torch.bfloat16, torch.float16):
            return _Fused.apply(first, second, cell)  # type: ignore[no-any-return,no-untyped-call]
    return _composed(first, second, cell)
