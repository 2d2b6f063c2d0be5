"""A small-world LSTM's whole sequence as one step of autograd, in float32 on a CPU.

With a step of autograd for each product and norm, its bookkeeping takes as long as the kernels.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blockwright.cpu.fused.lstm import Gates, GatesGrad
from blockwright.cpu.fused.norm import count_tasks
from blockwright.jit.scalars import f32
from blockwright.layout import Layout
from blockwright.ops import lstm, machine, norm, on_cpu
from blockwright.ops.norm import NormOptions


class NormedProduct(NamedTuple):
    """A sparse product and its norm. The last of a time step makes the gates."""

    layout: Layout
    options: NormOptions
    values: Tensor
    weight: Tensor
    bias: Tensor
    other: Tensor | None
    """What `options` joins with the norm's result, `[length, batch, width]`."""


_TENSORS = len(NormedProduct._fields) - 2


def _make_products(
    settings: Sequence[tuple[Layout, NormOptions]], tensors: Any
) -> list[NormedProduct]:
    return [
        NormedProduct(*one, *tensors[_TENSORS * n :][:_TENSORS]) for n, one in enumerate(settings)
    ]


def _by_time(tensor: Tensor | None, length: int) -> Sequence[Any]:
    return [None] * length if tensor is None else tensor.unbind()


class _WholeSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, length: int, h: Tensor, c: Tensor, *tensors: Any) -> Any:
        products, (batch, width) = _make_products(settings, tensors), h.shape
        # Each product's input at each time, and the cell. The first product's is the last output.
        states = [h.new_empty(length + 1, batch, width) for _ in range(len(products) + 1)]
        states[0][0], states[-1][0] = h, c
        gates, normed = h.new_empty(length, batch, 4 * width), h.new_empty(batch, 4 * width)
        *inputs, cells = (state.unbind() for state in states)
        others, kept = [_by_time(product.other, length) for product in products], list[Tensor]()
        tasks = [
            count_tasks(batch * product.layout.shape[0], machine.current()) for product in products
        ]
        for time, opened in enumerate(gates):
            for n, (layout, options, values, weight, bias, _) in enumerate(products):
                sums = on_cpu.linear(inputs[n][time], values, layout, None, None, None)
                y = inputs[n + 1][time] if n + 1 < len(products) else normed
                kept += sums, (statistics := h.new_empty(batch * options.segments, 2))
                operands = sums, weight, bias, others[n][time], y, statistics
                norm.run_kernel(options, tasks[n], *operands)
            results = opened, inputs[0][time + 1], cells[time + 1]
            lstm.run_kernel(Gates(f32, False), (normed, normed, cells[time]), *results)
        ctx.settings, ctx.tasks = settings, tasks
        ctx.save_for_backward(*tensors, gates, *states, *kept)
        return states[0][1:].clone(), cells[-1].clone()  # which the caller may change in place

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor, d_cell: Tensor) -> tuple[Tensor | None, ...]:
        lstm.refuse_second_derivatives()
        saved, count = ctx.saved_tensors, len(ctx.settings)
        products, (gates, *rest) = _make_products(ctx.settings, saved), saved[_TENSORS * count :]
        states, kept, (length, batch, _) = rest[: count + 1], rest[count + 1 :], gates.shape
        *inputs, cells = (state.unbind() for state in states)
        grads = [
            (
                gates.new_empty(length, batch, len(product.weight)),
                None if product.other is None else gates.new_empty(product.other.shape),
                gates.new_empty(length, tasks, 2, len(product.weight)),
            )
            for product, tasks in zip(products, ctx.tasks, strict=True)
        ]
        grads_by_time = [[_by_time(grad, length) for grad in three] for three in grads]
        others, d_h = [_by_time(product.other, length) for product in products], 0.0
        for time in reversed(range(length)):
            given = d_outputs[time] + d_h, d_cell, gates[time], cells[time], cells[time + 1]
            dy, d_cell = torch.empty_like(gates[time]), torch.empty_like(cells[time])
            lstm.run_kernel(GatesGrad(f32), given, dy, d_cell)
            for n, (layout, options, values, weight, bias, _) in reversed([*enumerate(products)]):
                statistics, sums = kept.pop(), kept.pop()
                y = inputs[n + 1][time] if options.relu else None
                results = [grad[time] for grad in grads_by_time[n]]
                operands = sums, weight, bias, others[n][time], y, statistics, dy, *results
                norm.run_kernel(options, ctx.tasks[n], *operands)
                d_h = dy = on_cpu.transposed_linear(results[0], values, layout, None)  # type: ignore[assignment]
        found: list[Tensor | None] = [None, None, dy, d_cell]
        for product, state, (d_sums, d_other, d_affine) in zip(
            products, states, grads, strict=False
        ):
            factors, d_values = (d_sums.flatten(0, 1).T, state[:-1].flatten(0, 1).T), None
            if ctx.needs_input_grad[len(found)]:
                d_values = on_cpu.sampled_matmul(*factors, product.layout, None)
            found += d_values, *d_affine.sum((0, 1)), d_other
        return tuple(found)


def run_sequence(
    products: Sequence[NormedProduct], length: int, h: Tensor, c: Tensor
) -> tuple[Tensor, Tensor]:
    """Each time step's output, and the last cell. The caller vouches for shapes and types."""
    settings, tensors = (
        [product[:2] for product in products],
        [x for product in products for x in product[2:]],
    )
    return _WholeSequence.apply(settings, length, h, c, *tensors)  # type: ignore[no-any-return,no-untyped-call]
