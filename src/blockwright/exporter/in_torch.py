"""Each of a program's operators in PyTorch. `_BY_OPERATOR`, at the end, lists them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from blockwright.cpu.integer import rotation
from blockwright.ops.activations import UNFUSED
from blockwright.ops.attention.fused import attention
from blockwright.ops.conv.operators import convolve
from blockwright.ops.functional import linear
from blockwright.ops.grouped.operators import GroupedWeight
from blockwright.ops.grouped.routing import ExpertLayer, routed_linear
from blockwright.program import operators as ops
from blockwright.program.graph import VALUE_TYPES, Graph, Node, Operator, Value
from blockwright.program.operators.gather import describe_bad_index
from blockwright.program.operators.routed import describe_bad_choice
from blockwright.program.operators.weights import WeightOperands, WeightOperator
from blockwright.weights.blocks import join_blocks

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: function for name, function in UNFUSED.items() if name},
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    **{f"to_{name}": partial(Tensor.to, dtype=getattr(torch, name)) for name in VALUE_TYPES},
    "equal": torch.eq,
}
_REDUCTIONS: dict[str, Any] = {"max": torch.amax, "min": torch.amin, "product": torch.prod}
_SCATTER_REDUCTIONS: dict[Any, str] = {
    "add": "sum",
    "mul": "prod",
    "maximum": "amax",
    "minimum": "amin",
}

WeightKeys = dict[Node, tuple[WeightOperands, bool]]
Observer = Callable[[Node], AbstractContextManager[object]]
"""Gives a context for each node to run in, those in bodies too."""


class Check(NamedTuple):
    """A way in which a layer may have failed. The device knows, but is asked only at the end."""

    root: Node
    """The node of the program's own graph that it is, or is within."""
    layer: str
    explain: Callable[[int], str]
    verdict: Tensor
    """Whether it failed, and the number for `explain`."""


def check_operators(nodes: Sequence[Node]) -> None:
    for node in nodes:
        if type(node.op) not in _BY_OPERATOR:
            raise ValueError(
                f"the operator {node.op.name!r} has no PyTorch version, so the program cannot "
                "become a module; run it with blockwright.runtime"
            )


def find_weights(graph: Graph) -> WeightKeys:
    """The key of each node's packed weight, which a module holds in float32 and PyTorch's order."""
    keys: WeightKeys = {}
    for node in graph.all_nodes():
        if isinstance(node.op, WeightOperator):
            weight = node.op.weight(*node.inputs)
            if weight.outs or weight.scales:
                # A tied table has a separate buffer, which the keys of saved state dicts count on.
                keys[node] = weight, isinstance(node.op, ops.Gather)
    return keys


def _unpack_weight(weight: WeightOperands, is_table: bool) -> np.ndarray:
    values, scales = weight.values.array, weight.scales.array if weight.scales else None
    if values is None or (weight.scales and scales is None):
        raise ValueError("a module needs each weight to be stored, and this program computes one")
    assert weight.format is not None
    if weight.outs is None:
        return weight.format.unpack_rows(values, scales)
    blocks = weight.format.unpack(values, scales, weight.layout, np.float32)
    if weight.layout and not is_table:
        return blocks
    return np.ascontiguousarray(join_blocks(blocks, weight.outs, weight.layout))


def _constant_array(value: Value) -> np.ndarray:
    return np.asarray(value.array, value.dtype if value.dtype in VALUE_TYPES else np.float32)


def stored_operands(graph: Graph) -> Iterator[tuple[object, Callable[[], np.ndarray]]]:
    """The key of each tensor that a module must hold, and what makes it."""
    used: list[Value | None] = list(graph.outputs)
    weights = find_weights(graph)
    for node in graph.all_nodes():
        if key := weights.get(node):
            yield key, partial(_unpack_weight, *key)
        used += [value for value in node.inputs if not key or value not in key[0][:2]]
        used += [value for body in node.op.bodies.values() for value in body.outputs]
    for value in used:
        if value is not None and value.array is not None and value.shape:
            yield value, partial(_constant_array, value)


class TorchInterpreter:
    """Runs one request. Nothing in it waits for the device, except a branch or a loop.

    Products are in the dtype of `like`, and the rest in float32 or wider. `stored` finds a tensor
    by a key of `stored_operands`. `cache` keeps scalars and masks on the device between requests.
    """

    def __init__(
        self,
        like: Tensor,
        stored: Callable[[object], Tensor],
        weights: WeightKeys,
        cache: Any,
        observe: Observer | None = None,
    ) -> None:
        self._like, self._stored, self._weights, self._cache = like, stored, weights, cache
        self._real = torch.promote_types(like.dtype, torch.float32)
        self._observe: Observer = observe or nullcontext
        self.checks: list[Check] = []
        self._open_nodes: list[Node] = []
        self._uses_statistics = False

    def run(self, graph: Graph, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        def run_node(node: Node, operands: list[Any]) -> Any:
            self._uses_statistics = node.outputs[-1] in graph.users
            if key := self._weights.get(node):  # the weight goes first, without its scales
                values, scales = key[0][:2]
                others = (x for x in operands if x is None or not (x is values or x is scales))
                operands = [self._stored(key), *others]
            self._open_nodes.append(node)
            with self._observe(node):
                results = _BY_OPERATOR[type(node.op)](
                    self, node.op, *map(self._to_tensor, operands)
                )
            self._open_nodes.pop()
            return results

        return tuple(map(self._to_tensor, graph.evaluate(inputs, run_node)))

    def _to_tensor(self, operand: Any) -> Any:
        if not isinstance(operand, Value):
            return operand
        if operand.shape:
            return self._stored(operand)
        key = operand, self._like.device
        if key not in self._cache:
            self._cache[key] = torch.tensor(_constant_array(operand), device=self._like.device)
        return self._cache[key]

    def to_module_dtype(self, x: Any) -> Any:
        return x.to(self._like.dtype) if x is not None and x.is_floating_point() else x

    def _widen(self, x: Tensor) -> Tensor:
        return x.to(self._real) if x.is_floating_point() else x

    def _check(self, explain: Callable[[int], str], failed: Tensor, numbers: Tensor) -> None:
        if failed.numel():
            has_failed, first = failed.reshape(-1).to(torch.uint8).max(0)
            verdict = torch.stack([has_failed.long(), numbers.long().take(first)])
            self.checks.append(
                Check(self._open_nodes[0], self._open_nodes[-1].layer, explain, verdict)
            )

    def _slice(self, op: Any, x: Tensor) -> Tensor:
        first = min(op.start, op.start + (op.count - 1) * op.step) if op.count else 0
        rest = x[(slice(None),) * op.axis + (slice(first, None, abs(op.step)),)]
        part = rest.narrow(op.axis, 0, op.count)
        return part if op.step > 0 else part.flip(op.axis)

    def _pad(self, op: Any, x: Tensor, fill: Tensor) -> Tensor:
        filled = fill.to(x.dtype).expand(self._open_nodes[-1].result.shape)
        padded = filled.clone(memory_format=torch.contiguous_format)
        axes = zip(op.before, x.shape, strict=True)
        padded[tuple(slice(before, before + size) for before, size in axes)] = x
        return padded

    def _reduce(self, op: ops.Reduce, x: Tensor) -> Any:
        rows, function = self._widen(x), _REDUCTIONS.get(op.function) or getattr(torch, op.function)
        return function(rows, -1, keepdim=True).to(rows.dtype)

    def _elementwise(self, op: ops.Elementwise, *operands: Tensor) -> Tensor:
        function, x = op.function, map(self._widen, operands)
        if not function.endswith("_div"):
            return (_FUNCTIONS.get(function) or getattr(torch, function))(*x)
        a, b = x
        self._check(lambda _: "an integer was divided by zero", b == 0, b)
        quotient = torch.div(a, b.masked_fill((b == 0) | (b == -1), 1), rounding_mode=function[:-4])
        return torch.where(b == -1, -a, quotient)

    def _loop(self, op: ops.While, *x: Tensor) -> tuple[Tensor, ...]:
        count, earlier = len(op.step.outputs), len(self.checks)
        while self.run(op.test, x)[0] and not any(c.verdict[0] for c in self.checks[earlier:]):
            del self.checks[earlier:]
            x = self.run(op.step, x) + x[count:]
        return x[:count]

    def _scan(self, op: ops.Scan, *x: Tensor) -> tuple[Tensor, ...]:
        end, steps = op.carried + op.scanned, []
        states = x[: op.carried]
        for rows in zip(*x[op.carried : end], strict=True):
            results = self.run(op.step, (*states, *rows, *x[end:]))
            states = results[: op.carried]
            steps.append(results[op.carried :])
        return *states, *map(torch.stack, zip(*steps, strict=True))

    def _scatter(self, op: ops.Scatter, table: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        rows, (table, updates) = len(table), map(self._widen, (table, updates))
        at, updates = (
            self._check_indices(indices, rows, op.wraps),
            updates.reshape(-1, *table.shape[1:]),
        )
        if reduce := _SCATTER_REDUCTIONS.get(op.combine):
            spread = at.reshape(-1, *[1] * (table.dim() - 1)).expand_as(updates)
            return table.scatter_reduce(0, spread, updates, reduce)
        # PyTorch leaves it open which of several updates of a row stays.
        order = torch.arange(len(at), device=at.device)
        last = at.new_zeros(rows).scatter_reduce(0, at, order, "amax")
        return table.index_put((at,), updates[last[at]])

    def _custom(self, op: ops.Custom, *x: Tensor) -> tuple[Tensor, ...]:
        arrays = ((y.float() if y.is_floating_point() else y).numpy(force=True) for y in x)
        return tuple(torch.tensor(y, device=self._like.device) for y in op.reference(*arrays))

    def _check_indices(self, given: Tensor, rows: int, wraps: bool) -> Tensor:
        """They are flattened, and made safe to use."""
        indices = torch.where(given < 0, given + rows, given) if wraps else given
        self._check(
            partial(describe_bad_index, rows=rows), (indices < 0) | (indices >= rows), given
        )
        return indices.clamp(0, rows - 1).reshape(-1)

    def _gather(self, op: ops.Gather, table: Tensor, indices: Tensor, *others: Any) -> Tensor:
        at, shape = (
            self._check_indices(indices, len(table), op.wraps),
            (*indices.shape, *table.shape[1:]),
        )
        rows = table.index_select(0, at).reshape(shape) if len(table) else table.new_zeros(shape)
        rows, factors = self._rotate(rows, op.rotation), (None, *others)[-1]
        return rows if factors is None else rows * factors

    def _rotate(self, x: Tensor, size: int) -> Tensor:
        if not size:
            return x
        if (key := ("rotation", size, x.device)) not in self._cache:
            self._cache[key] = torch.tensor(rotation.matrix(size), device=x.device)
        x = self._widen(x)
        mixing: Tensor = self._cache[key]
        return torch.matmul(x.unflatten(-1, (-1, size)), mixing.to(x.dtype)).flatten(-2)

    def _product(self, op: Any, weight: Tensor, x: Tensor, *others: Tensor | None) -> Tensor:
        x, bias, residual = map(self.to_module_dtype, (x, *others[-2:]))
        if isinstance(op, ops.Conv):
            kernel = weight.reshape(op.outs, *op.window, -1).permute(0, 3, 1, 2)
            y = F.conv2d(x.permute(0, 3, 1, 2), kernel, bias, op.stride, 0, op.dilation)
            y = y.permute(0, 2, 3, 1)
        elif isinstance(op, ops.SparseConv):
            y = _convolve_sparse(op, weight, x, bias)
        elif op.layout is None:
            y = F.linear(x, weight, bias)
        elif residual is None:
            return linear(x, weight.mT, op.layout, bias, activation=op.activation)
        else:
            y = linear(x, weight.mT, op.layout, bias)
        y = y if residual is None else y + residual
        return UNFUSED[op.activation](y) if op.activation else y

    def _integer_product(self, op: Any, weight: Tensor, x: Tensor, *others: Any) -> Tensor:
        bias, residual, factors = (*others, None)[:3]
        x = self._rotate(x if factors is None else x * factors, op.rotation)
        return self._product(op, weight, x, bias, residual)

    def _routed(self, op: Any, weight: Tensor, x: Tensor, *others: Any) -> Tensor:
        is_integer = isinstance(op, ops.IntegerLinear)
        operands: tuple[Any, ...] = (*others, None)[:3] if is_integer else (*others[-2:], None)
        bias, choices, factors = operands
        is_outside = (choices < 0) | (choices >= op.experts)
        self._check(partial(describe_bad_choice, experts=op.experts), is_outside, choices)
        x = self._rotate(x if factors is None else x * factors, op.attributes.get("rotation", 0))
        shape, chosen = (op.experts, op.outs // op.experts, x.shape[2]), choices[..., 0]
        if op.layout is None:
            stack = GroupedWeight(weight.view(shape), None, None, shape)
        else:
            row_starts, block_cols = op.layout._index_tensors
            stack = GroupedWeight(weight.mT, row_starts, block_cols, shape)
        layer = ExpertLayer(stack, None if bias is None else bias.view(shape[:2]), shape[1])
        y = layer.finish(routed_linear(self.to_module_dtype(x), stack, chosen), chosen)
        return UNFUSED[op.activation](y) if op.activation else y

    def _integer_conv(self, op: Any, weight: Tensor, x: Tensor, *others: Any) -> Tensor:
        bias, residual, factors = (*others, None)[:3]
        windows = _unfold(op.unfold, x if factors is None else x * factors)
        return self._product(op, weight, windows, bias, residual)

    def _attention(self, op: Any, *operands: Tensor | None) -> tuple[Tensor, Tensor | None]:
        q, k, v, mask, slopes = map(self.to_module_dtype, operands)
        shape = *q.shape[:3], k.shape[2]
        mask = None if mask is None else mask.expand(shape)
        hides_keys = mask is None or (
            mask.dtype is torch.bool and all(mask.stride(i) == 0 or shape[i] == 1 for i in (1, 2))
        )
        is_plain = op.softcap is None and slopes is None and not (op.causal and mask is not None)
        if not self._uses_statistics and op.pattern is None and is_plain:
            options = {"is_causal": op.causal, "enable_gqa": q.shape[1] != k.shape[1]}
            return F.scaled_dot_product_attention(q, k, v, mask, scale=op.scale, **options), None
        if not self._uses_statistics and op.pattern is not None and hides_keys:
            names = "scale", "softcap", "q_offset", "kv_offset"
            options = {name: getattr(op, name) for name in names}
            key_mask = None if mask is None else mask[:, 0, 0]
            out = attention(q, k, v, op.pattern, key_mask=key_mask, alibi_slopes=slopes, **options)
            return out, None
        return self._unfused_attention(op, mask, slopes, *map(self._widen, (q, k, v)))

    def _biased_attention(self, op: Any, *operands: Any) -> tuple[Tensor, Tensor]:
        """A greatest score that is the log-sum-exp, with a sum of 1, says the same."""
        (q, k, v), (mask, slopes, bias) = map(self.to_module_dtype, operands[:3]), operands[3:]
        options = {
            name: getattr(op, name) for name in ("scale", "softcap", "q_offset", "kv_offset")
        }
        options["key_mask"] = (
            None if mask is None else mask.expand(len(q), 1, 1, k.shape[2])[:, 0, 0]
        )
        options |= {"alibi_slopes": slopes, "bias": bias if bias.dim() == 2 else bias.mT}
        out, lse = attention(q, k, v, op.pattern, return_lse=True, **options)
        return out, torch.stack([lse, torch.ones_like(lse)], 2)

    def _unfused_attention(
        self, op: Any, mask: Tensor | None, slopes: Tensor | None, q: Tensor, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor]:
        """With dense scores, for what no fused kernel gives."""
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        rows = torch.arange(q.shape[2], device=q.device)[:, None] + op.q_offset
        cols = torch.arange(k.shape[2], device=q.device) + op.kv_offset
        scores = q @ k.mT * op.scale
        if op.softcap is not None:
            scores = torch.tanh(scores / op.softcap) * op.softcap
        if slopes is not None:
            scores = scores - slopes[..., None, None] * (rows - cols).abs()
        masks = [mask, cols <= rows if op.causal else None]
        if op.pattern is not None:
            if (key := (op.pattern, q.device)) not in self._cache:
                self._cache[key] = torch.tensor(op.pattern.to_dense(), device=q.device)
            masks.append(self._cache[key][..., rows, cols])
        for term in masks:
            if term is not None:
                is_bool = term.dtype is torch.bool
                scores = scores.masked_fill(~term, -math.inf) if is_bool else scores + term
        peak = scores.amax(-1, keepdim=True).clamp_min(torch.finfo(torch.float32).min)
        total = (weights := (scores - peak).exp()).sum(-1, keepdim=True)
        return torch.where(total == 0, 0, weights @ v / total), torch.cat([peak, total], -1).mT


def _convolve_sparse(op: ops.SparseConv, weight: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    layout = op.channel_layout
    values = weight.unflatten(0, (layout.nnz, op.geometry.taps)).flatten(1, 2).mT
    matrix = *layout._index_tensors, layout.shape, op.window, op.transposed
    y: Tensor = convolve(x.movedim(-1, 1), values, bias, *matrix, op.size, False)
    return y.movedim(1, -1)


def _unfold(op: ops.Unfold, x: Tensor) -> Tensor:
    for axis, (size, stride, gap) in enumerate(zip(op.window, op.stride, op.dilation, strict=True)):
        x = x.unfold(axis + 1, (size - 1) * gap + 1, stride)[..., ::gap]
    return x.movedim(3, 5).flatten(3)


# Each is given the interpreter, the operator and its operands. A subclass needs a line too.
_BY_OPERATOR: dict[type[Operator], Any] = {
    ops.Attention: TorchInterpreter._attention,
    ops.IntegerAttention: lambda *given: TorchInterpreter._attention(*given)[0],
    ops.BFloat16Attention: TorchInterpreter._attention,
    ops.BFloat16Linear: TorchInterpreter._product,
    ops.BiasedAttention: TorchInterpreter._biased_attention,
    ops.Concat: lambda self, op, *parts: torch.cat(parts, op.axis),
    ops.Cond: lambda self, op, flag, *x: self.run(op.then if flag else op.otherwise, x),
    ops.Conv: TorchInterpreter._product,
    ops.CumSum: lambda self, op, x: (rows := self._widen(x)).cumsum(-1, dtype=rows.dtype),
    ops.Custom: TorchInterpreter._custom,
    ops.Elementwise: TorchInterpreter._elementwise,
    ops.Expand: lambda self, op, x: x.expand(op.shape),
    ops.Fused: lambda self, op, *x: self.run(op.body, x),
    ops.Gather: TorchInterpreter._gather,
    ops.IntegerConv: TorchInterpreter._integer_conv,
    ops.IntegerLinear: TorchInterpreter._integer_product,
    ops.Iota: lambda self, op: torch.arange(op.count, device=self._like.device),
    ops.Linear: TorchInterpreter._product,
    ops.MatMul: lambda self, op, a, b: self.to_module_dtype(a) @ self.to_module_dtype(b),
    ops.Pad: TorchInterpreter._pad,
    ops.Reduce: TorchInterpreter._reduce,
    ops.Reshape: lambda self, op, x: x.reshape(op.shape),
    ops.RoutedBFloat16Linear: TorchInterpreter._routed,
    ops.RoutedIntegerLinear: TorchInterpreter._routed,
    ops.RoutedLinear: TorchInterpreter._routed,
    ops.Scan: TorchInterpreter._scan,
    ops.Scatter: TorchInterpreter._scatter,
    ops.SizeOf: lambda self, op: torch.full((), op.size, device=self._like.device),
    ops.Slice: TorchInterpreter._slice,
    ops.Sort: lambda self, op, x: tuple(
        y[..., : op.count] for y in x.sort(stable=True, descending=op.descending)
    ),
    ops.SparseConv: TorchInterpreter._product,
    ops.Transpose: lambda self, op, x: x.permute(op.axes),
    ops.Unfold: lambda self, op, x: _unfold(op, x),
    ops.While: TorchInterpreter._loop,
}
