"""The registered operators, which graphs record: `torch.ops.blockwright.*`.

They take a layout as its two index tensors and some integers, and check the indices on each call.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blockwright.interop import compat
from blockwright.interop.indices import layout_of
from blockwright.layout.geometry import as_block
from blockwright.ops import activations, checks, devices, gradients, on_cpu

_INDICES = "Tensor row_starts, Tensor block_cols"
_library = torch.library.Library("blockwright", "DEF")


def define(schema: str) -> Callable[..., Tensor]:
    # Inductor's CUDA graphs warm up in a pool of their own, in which no table may be kept.
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe])
    return getattr(torch.ops.blockwright, name).default  # type: ignore[no-any-return]


def define_composite(schema: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An operator that is made of others. Export keeps it whole."""
    operator = define(schema)
    _library.impl(schema.partition("(")[0], function, "CompositeImplicitAutograd")
    return operator


linear = define(
    f"linear(Tensor x, Tensor values, {_INDICES}, SymInt[] shape, Tensor? bias, str? activation, "
    "Tensor? gate) -> Tensor"
)
transposed_linear = define(
    f"transposed_linear(Tensor dy, Tensor values, {_INDICES}, SymInt[] shape, Tensor? gate)"
    " -> Tensor"
)
sampled_matmul = define(
    f"sampled_matmul(Tensor a, Tensor b, {_INDICES}, SymInt[] block, Tensor? gate) -> Tensor"
)


class RegisteredProducts(NamedTuple):
    """The `Products` that go through the dispatcher."""

    indices: tuple[Tensor, Tensor]
    shape: Sequence[int]
    block: Sequence[int]

    def linear(self, x: Tensor, values: Tensor, gate: Tensor | None) -> Tensor:
        return linear(x, values, *self.indices, self.shape, None, None, gate)

    def transposed(self, dy: Tensor, values: Tensor, gate: Tensor | None) -> Tensor:
        return transposed_linear(dy, values, *self.indices, self.shape, gate)

    def sampled(self, a: Tensor, b: Tensor, gate: Tensor | None) -> Tensor:
        return sampled_matmul(a, b, *self.indices, self.block, gate)


def _block_of(values: Tensor, shape: Sequence[int]) -> Sequence[int]:
    if values.dim() != 3:
        raise ValueError(
            f"values has shape {tuple(values.shape)}, but needs three dimensions: "
            "[blocks, block rows, block columns]"
        )
    if len(shape) != 2:
        raise ValueError(f"shape must be (out, in), got {tuple(shape)}")
    return values.shape[1:]


def _shape_of(a: Tensor, b: Tensor) -> tuple[int, int]:
    if a.dim() != 2 or b.dim() != 2:
        raise ValueError(f"a and b must be matrices, got shapes {tuple(a.shape)}, {tuple(b.shape)}")
    return a.shape[0], b.shape[0]


class _LinearRules:
    name = "linear"

    @staticmethod
    def real(x: Tensor, values: Tensor, *rest: Any) -> Tensor:
        row_starts, block_cols, shape, bias, activation, gate = rest
        layout = layout_of(row_starts, block_cols, shape, _block_of(values, shape))
        return devices.products(x).linear(x, values, layout, bias, activation, gate)

    @staticmethod
    def fake(x: Tensor, values: Tensor, *rest: Any) -> Tensor:
        _, block_cols, shape, bias, activation, gate = rest
        block, nnz = _block_of(values, shape), block_cols.numel()
        checks.check_product(x, values, bias, gate, shape, block, nnz)
        activations.check_activation(activation)
        return x.new_empty((*x.shape[:-1], shape[0]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, values, row_starts, block_cols, ctx.shape, bias, ctx.activation, gate = inputs
        saved = output if ctx.activation == "relu" else bias if ctx.activation else None
        ctx.save_for_backward(x, values, row_starts, block_cols, gate, saved)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, values, row_starts, block_cols, gate, saved = ctx.saved_tensors
        if ctx.activation == "relu":
            dy = activations.gradient("relu", dy, saved)
        elif ctx.activation:
            z = linear(x, values, row_starts, block_cols, ctx.shape, saved, None, gate)
            dy = activations.gradient(ctx.activation, dy, z)
        products = RegisteredProducts((row_starts, block_cols), ctx.shape, values.shape[1:])
        needs = ctx.needs_input_grad
        dx, dvalues, dgate = gradients.of_linear(
            products, dy, x, values, gate, (needs[0], needs[1], needs[7])
        )
        dbias = gradients.of_bias(dy) if needs[5] else None
        return dx, dvalues, None, None, None, dbias, None, dgate


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.sizes, gate = inputs
    ctx.save_for_backward(*tensors, gate)


class _TransposedRules:
    name = "transposed_linear"
    setup_context = staticmethod(_save_operands)

    @staticmethod
    def real(dy: Tensor, values: Tensor, *rest: Any) -> Tensor:
        row_starts, block_cols, shape, gate = rest
        layout = layout_of(row_starts, block_cols, shape, _block_of(values, shape))
        return devices.products(dy).transposed_linear(dy, values, layout, gate)

    @staticmethod
    def fake(dy: Tensor, values: Tensor, *rest: Any) -> Tensor:
        _, block_cols, shape, gate = rest
        block, nnz = _block_of(values, shape), block_cols.numel()
        checks.check_product(dy, values, None, gate, shape, block, nnz, transposed=True)
        return dy.new_empty((*dy.shape[:-1], shape[1]))

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor | None, ...]:
        dy, values, row_starts, block_cols, gate = ctx.saved_tensors
        products = RegisteredProducts((row_starts, block_cols), ctx.sizes, values.shape[1:])
        needs = [ctx.needs_input_grad[i] for i in (0, 1, 5)]
        ddy, dvalues, dgate = gradients.of_transposed(products, dx, dy, values, gate, needs)
        return ddy, dvalues, None, None, None, dgate


class _SampledRules:
    name = "sampled_matmul"
    setup_context = staticmethod(_save_operands)

    @staticmethod
    def real(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
        row_starts, block_cols, block, gate = rest
        layout = layout_of(row_starts, block_cols, _shape_of(a, b), as_block(block))
        return devices.products(a).sampled_matmul(a, b, layout, gate)

    @staticmethod
    def fake(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
        _, block_cols, (rows, cols), gate = rest
        checks.check_sampled(a, b, gate, shape=_shape_of(a, b), nnz=block_cols.numel())
        return on_cpu.empty_values(a, block_cols.numel(), rows, cols, dtype=a.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b, row_starts, block_cols, gate = ctx.saved_tensors
        products = RegisteredProducts((row_starts, block_cols), _shape_of(a, b), ctx.sizes)
        needs = [ctx.needs_input_grad[i] for i in (0, 1, 5)]
        da, db, dgate = gradients.of_sampled(products, grad, a, b, gate, needs)
        return da, db, None, None, None, dgate


def autocast(operand: Any) -> Any:
    """`operand` as its device's autocast, if that is on, hands it to a matrix product."""
    eligible = isinstance(operand, Tensor) and operand.is_floating_point()
    if eligible and operand.dtype != torch.float64 and (operand.is_cpu or operand.is_cuda):
        device = operand.device.type
        if torch.is_autocast_enabled(device):
            return operand.to(torch.get_autocast_dtype(device))
    return operand


def _make_autocast_kernel(
    operator: Callable[..., Tensor], casts: int, device: str
) -> Callable[..., Tensor]:
    def run(*arguments: Any) -> Tensor:
        operands = [autocast(operand) for operand in arguments[:casts]]
        with torch.autocast(device, enabled=False):
            return operator(*operands, *arguments[casts:])

    return run


def _make_vmap_rule(
    operator: Callable[..., Tensor], batches_first_operand: bool
) -> Callable[..., tuple[Any, int]]:
    def run(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
        batched = [i for i, dim in enumerate(dims) if isinstance(dim, int)]
        # A batch of scalars must not pass for one row.
        if batched == [0] and batches_first_operand and arguments[0].dim() > 1:
            return operator(arguments[0].movedim(dims[0], 0), *arguments[1:]), 0
        results = [
            operator(
                *(a.select(dims[i], index) if i in batched else a for i, a in enumerate(arguments))
            )
            for index in range(info.batch_size)
        ]
        if isinstance(results[0], tuple):
            return tuple(map(torch.stack, zip(*results, strict=True))), 0
        return torch.stack(results), 0

    return run


def register(rules: Any, *, batches_first_operand: bool, casts: int = -1) -> None:
    """Give the operator `rules.name` its kernel, its shapes and its gradients.

    `rules` is a class of static methods: `real` computes the result, `fake` only shapes it, and
    `setup_context` and `backward` are those of an autograd function. Autocast applies to the
    arguments up to `casts`.
    """
    operator = getattr(torch.ops.blockwright, rules.name).default
    # For every device, so that one without kernels gets an error of ours that names it.
    _library.impl(rules.name, rules.real, "CompositeExplicitAutograd")
    for device in ("cpu", "cuda"):
        cast = _make_autocast_kernel(operator, casts, device)
        _library.impl(rules.name, cast, f"Autocast{device.upper()}")
    torch.library.register_fake(operator, rules.fake, lib=_library)
    torch.library.register_vmap(
        operator, _make_vmap_rule(operator, batches_first_operand), lib=_library
    )
    compat.register_autograd(_library, operator, rules.backward, rules.setup_context)


register(_LinearRules, batches_first_operand=True)
register(_TransposedRules, batches_first_operand=True)
register(_SampledRules, batches_first_operand=False)
