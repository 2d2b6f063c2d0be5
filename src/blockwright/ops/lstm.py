"""An LSTM's gates: fused where that is possible, and otherwise composed of PyTorch's operators."""

from typing import Any

import torch
from torch import Tensor

from blockwright.cpu.fused import lstm
from blockwright.interop import compat
from blockwright.ops import machine
from blockwright.ops.checks import SCALARS
from blockwright.ops.on_cpu import address, storage_span


def refuse_second_derivatives(*_: object) -> None:
    """Call it in a backward pass whose result could not be differentiated rightly."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "Blockwright's LSTMs and Reused have no second derivative, so create_graph=True "
            "cannot pass through them; call the sparse layers yourself at each step"
        )


def run_kernel(kernel: Any, inputs: tuple[Tensor, ...], *results: Tensor) -> None:
    for tensor in inputs:
        address(tensor, storage_span(tensor))
    tensors = *(tensor.resolve_neg().contiguous() for tensor in inputs), *results
    cell, addresses = results[-1], [tensor.data_ptr() for tensor in tensors]
    lstm.run(kernel, machine.current(), len(cell), cell.shape[1], addresses)


class _FusedGates(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, first: Tensor, second: Tensor | None, cell: Tensor
    ) -> tuple[Tensor, Tensor]:
        gates, output, new_cell = (tensor.new_empty(tensor.shape) for tensor in (first, cell, cell))
        kernel, terms = (
            lstm.Gates(SCALARS[cell.dtype], second is not None),
            (first, first if second is None else second),
        )
        run_kernel(kernel, (*terms, cell), gates, output, new_cell)
        ctx.save_for_backward(gates, cell, new_cell)
        return output, new_cell

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_new_cell: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        gates, cell, new_cell = ctx.saved_tensors
        d_gates, d_cell = gates.new_empty(gates.shape), cell.new_empty(cell.shape)
        kernel = lstm.GatesGrad(SCALARS[cell.dtype])
        run_kernel(kernel, (d_output, d_new_cell, gates, cell, new_cell), d_gates, d_cell)
        return d_gates, d_gates if ctx.needs_input_grad[1] else None, d_cell


def gates(first: Tensor, second: Tensor | None, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the new cell, from one or two terms of the gates, each [rows, 4 x width]."""
    if (
        compat.is_unobserved()
        and cell.dim() == 2
        and all(
            type(tensor) is Tensor
            and (tensor.dtype, tensor.device) == (cell.dtype, cell.device)
            and tensor.shape == (len(cell), cell.shape[1] * count)
            for tensor, count in ((first, 4), (second, 4), (cell, 1))
            if tensor is not None
        )
    ):
        if cell.is_cuda and compat.fused_lstm_cell is not None:
            second = torch.zeros_like(first) if second is None else second
            return compat.fused_lstm_cell(first, second, cell)[:2]  # type: ignore[no-any-return]
        if cell.is_cpu and cell.dtype in (torch.float32, torch.bfloat16, torch.float16):
            return _FusedGates.apply(first, second, cell)  # type: ignore[no-any-return,no-untyped-call]
    sums = first if second is None else first + second
    input_gate, forget_gate, candidate, output_gate = sums.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell
