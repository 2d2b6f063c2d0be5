"""Each of a program's operators in PyTorch."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from blockwright.ops.activations import UNFUSED
from blockwright.ops.attention.fused import attention
from blockwright.ops.functional import linear
from blockwright.program import operators as ops
from blockwright.program.graph import VALUE_TYPES, Graph, Node, Value
from blockwright.program.operators.weights import WeightOperands, WeightOperator
from blockwright.weights.blocks import join_blocks

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: own for name, own in UNFUSED.items() if name},
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    **{f"to_{name}": partial(Tensor.to, dtype=getattr(torch, name)) for name in VALUE_TYPES},
    "equal": torch.eq,
}
_REDUCTIONS: dict[str, Any] = {"max": torch.amax, "min": torch.amin, "product": torch.prod}


def _weight_key(node: Node) -> tuple[WeightOperands, bool] | None:
    """Names a packed weight or table, which the module holds in float32 and in PyTorch's order."""
    if not isinstance(node.op, WeightOperator):
        return None
    weight = node.op.weight(*node.inputs)
    # A tied table is a buffer of its own, which the keys of saved state dicts count on.
    return (weight, isinstance(node.op, ops.Gather)) if weight.outs or weight.scales else None


def _unpack_weight(weight: WeightOperands) -> np.ndarray:
    values, scales = weight.values.array, weight.scales.array if weight.scales else None
    if values is None or (weight.scales and scales is None):
        raise ValueError("a module needs each weight to be stored, and this program computes one")
    assert weight.format is not None
    if weight.outs is None:
        return weight.format.unpack_rows(values, scales)
    blocks = weight.format.unpack(values, scales, weight.layout)
    return blocks if weight.layout else np.ascontiguousarray(join_blocks(blocks, weight.outs, None))


def _plain(value: Value) -> np.ndarray:
    return np.asarray(value.array, value.dtype if value.dtype in VALUE_TYPES else np.float32)


def stored_operands(graph: Graph) -> Iterator[tuple[object, Callable[[], np.ndarray]]]:
    """The key of each tensor that a module must hold, and what makes it."""
    used: list[Value | None] = list(graph.outputs)
    for node in graph.all_nodes():
        key = _weight_key(node)
        if key is not None:
            yield key, partial(_unpack_weight, key[0])
        used += [own for own in node.inputs if key is None or own not in key[0][:2]]
        used += [own for body in node.op.bodies.values() for own in body.outputs]
    for value in used:
        if value is not None and value.array is not None and value.shape:
            yield value, partial(_plain, value)


class Run:
    """One request. Nothing in it waits for the device, except a branch or a loop.

    Products are in the dtype of `like`, and the rest in float32 or wider.
    """

    def __init__(
        self, like: Tensor, stored: Callable[[object], Tensor], numbers: dict[Any, Tensor]
    ) -> None:
        self._like, self._stored, self._numbers = like, stored, numbers
        self._real = torch.promote_types(like.dtype, torch.float32)
        self.checks: list[tuple[str, str, Tensor]] = []
        """A layer, a cause, and whether it failed so."""
        self._node: Node
        self._uses_statistics = False

    def graph(self, graph: Graph, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        def of_node(node: Node, operands: list[Any]) -> Any:
            key, self._node = _weight_key(node), node
            self._uses_statistics = node.outputs[-1] in graph.users
            tensors = [
                self._tensor(own)
                for own in operands
                if not (key and any(own is part for part in key[0][:2] if part))
            ]
            return self._apply(node.op, *([self._stored(key)] if key else []), *tensors)

        return tuple(map(self._tensor, graph.evaluate(inputs, of_node)))

    def _tensor(self, given: Any) -> Any:
        if not isinstance(given, Value):
            return given
        if given.shape:
            return self._stored(given)
        key = given, self._like.device
        if key not in self._numbers:
            self._numbers[key] = torch.tensor(_plain(given), device=self._like.device)
        return self._numbers[key]

    def as_result(self, x: Any) -> Any:
        return x.to(self._like.dtype) if x is not None and x.is_floating_point() else x

    def _wide(self, x: Tensor) -> Tensor:
        return x.to(self._real) if x.is_floating_point() else x

    def _check(self, cause: str, failed: Tensor) -> None:
        self.checks.append((self._node.layer, cause, failed.any()))

    def _apply(self, op: Any, *x: Any) -> Any:
        device = self._like.device
        match op:
            case ops.Reshape():
                return x[0].reshape(op.shape)
            case ops.Transpose():
                return x[0].permute(op.axes)
            case ops.Expand():
                return x[0].expand(op.shape)
            case ops.Slice():
                start, count = cast(int, op.start), cast(int, op.count)
                first = min(start, start + (count - 1) * op.step) if count else 0
                rest = x[0][(slice(None),) * op.axis + (slice(first, None, abs(op.step)),)]
                part = rest.narrow(op.axis, 0, count)
                return part if op.step > 0 else part.flip(op.axis)
            case ops.Concat():
                return torch.cat(x, op.axis)
            case ops.Pad():
                whole = (
                    x[1]
                    .to(x[0].dtype)
                    .expand(self._node.result.shape)
                    .clone(memory_format=torch.contiguous_format)
                )
                whole[
                    tuple(slice(a, a + n) for a, n in zip(op.before, x[0].shape, strict=True))
                ] = x[0]
                return whole
            case ops.Iota():
                return torch.arange(cast(int, op.count), device=device)
            case ops.SizeOf():
                return torch.full((), cast(int, op.size), device=device)
            case ops.Elementwise():
                return self._elementwise(op.function, *map(self._wide, x))
            case ops.Reduce():
                rows, function = (
                    self._wide(x[0]),
                    _REDUCTIONS.get(op.function) or getattr(torch, op.function),
                )
                return function(rows, -1, keepdim=True).to(rows.dtype)
            case ops.CumSum():
                return (rows := self._wide(x[0])).cumsum(-1, dtype=rows.dtype)
            case ops.Fused():
                return self.graph(op.body, x)
            case ops.Cond():
                return self.graph(op.then if x[0] else op.otherwise, x[1:])
            case ops.While():
                return self._loop(op, x)
            case ops.Gather():
                return self._gather(op, *x[:2])
            case ops.MatMul():
                return self.as_result(x[0]) @ self.as_result(x[1])
            case ops.Linear() | ops.Conv():
                return self._product(op, x[0], *map(self.as_result, (x[1], *x[-2:])))
            case ops.Attention():
                return self._attention(op, *map(self.as_result, x))
        raise AssertionError(op)

    def _elementwise(self, function: str, *x: Tensor) -> Tensor:
        if not function.endswith("_div"):
            return (_FUNCTIONS.get(function) or getattr(torch, function))(*x)
        a, b = x
        self._check("an integer was divided by zero", b == 0)
        quotient = torch.div(a, b.masked_fill((b == 0) | (b == -1), 1), rounding_mode=function[:-4])
        return torch.where(b == -1, -a, quotient)

    def _loop(self, op: ops.While, x: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        count, known = len(op.step.outputs), len(self.checks)
        while self.graph(op.test, x)[0] and not any(flag for *_, flag in self.checks[known:]):
            del self.checks[known:]
            x = self.graph(op.step, x) + x[count:]
        return x[:count]

    def _gather(self, op: ops.Gather, table: Tensor, indices: Tensor) -> Tensor:
        rows = len(table)
        indices = torch.where(indices < 0, indices + rows, indices) if op.wraps else indices
        self._check(f"an index is out of range for {rows} rows", (indices < 0) | (indices >= rows))
        shape = *indices.shape, *table.shape[1:]
        if not rows:
            return table.new_zeros(shape)
        return table.index_select(0, indices.clamp(0, rows - 1).reshape(-1)).reshape(shape)

    def _product(
        self, op: Any, weight: Tensor, x: Tensor, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        if isinstance(op, ops.Conv):
            kernel = weight.reshape(op.outs, *op.window, -1).permute(0, 3, 1, 2)
            y = F.conv2d(x.permute(0, 3, 1, 2), kernel, bias, op.stride, 0, op.dilation).permute(
                0, 2, 3, 1
            )
        elif op.layout is None:
            y = F.linear(x, weight, bias)
        elif residual is None:
            return linear(x, weight.mT, op.layout, bias, activation=op.activation)
        else:
            y = linear(x, weight.mT, op.layout, bias)
        y = y if residual is None else y + residual
        return UNFUSED[op.activation](y) if op.activation else y

    def _attention(
        self, op: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, slopes: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        shape = *q.shape[:3], k.shape[2]
        mask = None if mask is None else mask.expand(shape)
        hides_keys = mask is None or (
            mask.dtype is torch.bool and all(mask.stride(i) == 0 or shape[i] == 1 for i in (1, 2))
        )
        is_plain = op.softcap is None and slopes is None and not (op.causal and mask is not None)
        if not self._uses_statistics and op.pattern is None and is_plain:
            options = {
                "is_causal": op.causal,
                "scale": op.scale,
                "enable_gqa": q.shape[1] != k.shape[1],
            }
            return F.scaled_dot_product_attention(q, k, v, mask, **options), None
        if not self._uses_statistics and op.pattern is not None and hides_keys:
            options = {
                name: getattr(op, name) for name in ("scale", "softcap", "q_offset", "kv_offset")
            }
            key_mask = None if mask is None else mask[:, 0, 0]
            return attention(
                q, k, v, op.pattern, key_mask=key_mask, alibi_slopes=slopes, **options
            ), None
        return self._spelt_out(op, self._wide(q), self._wide(k), self._wide(v), mask, slopes)

    def _spelt_out(
        self, op: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, slopes: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """With dense scores, for what no fused kernel gives."""
        k, v = (own.repeat_interleave(q.shape[1] // k.shape[1], 1) for own in (k, v))
        rows = torch.arange(q.shape[2], device=q.device)[:, None] + op.q_offset
        cols = torch.arange(k.shape[2], device=q.device) + op.kv_offset
        scores = q @ k.mT * op.scale
        if op.softcap is not None:
            scores = torch.tanh(scores / op.softcap) * op.softcap
        if slopes is not None:
            scores = scores - slopes[..., None, None] * (rows - cols).abs()
        masks = [mask, cols <= rows if op.causal else None]
        if op.pattern is not None:
            if (key := (op.pattern, q.device)) not in self._numbers:
                self._numbers[key] = torch.tensor(op.pattern.to_dense(), device=q.device)
            masks.append(self._numbers[key][..., rows, cols])
        for own in masks:
            if own is not None:
                scores = (
                    scores.masked_fill(~own, -math.inf) if own.dtype is torch.bool else scores + own
                )
        most = scores.amax(-1, keepdim=True).clamp_min(torch.finfo(torch.float32).min)
        total = (shares := (scores - most).exp()).sum(-1, keepdim=True)
        return torch.where(total == 0, 0, shares @ v / total), torch.cat([most, total], -1).mT
