"""The products on GPU tensors, without gradients. They are called as those of `on_cpu` are."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blockwright.cpu.common.checks import check_activation
from blockwright.gpu import tuned
from blockwright.gpu.common import aligning
from blockwright.gpu.dense.gemm import DenseProduct
from blockwright.gpu.dense.tiles import MAX_GEMM_ROWS, uses_triton_gemm
from blockwright.gpu.sparse import vendor
from blockwright.gpu.sparse.forward import SparseProduct
from blockwright.gpu.sparse.sampled import SampledProduct
from blockwright.gpu.sparse.tiles import prefers_vendor
from blockwright.layout import Layout
from blockwright.ops import checks
from blockwright.ops.activations import UNFUSED
from blockwright.ops.on_cpu import accumulator_dtype, address, detach_checked, storage_span
from blockwright.ops.signatures import find_or_prepare, signature
from blockwright.tuning.choice import Choice

Product = Callable[..., Tensor]
"""Takes two operands, the gate and the bias."""

_MATMULS_KEPT = 256
_matmuls: dict[Hashable, Product] = {}


def choose_linear(
    x: Tensor,
    values: Tensor,
    layout: Layout,
    activation: str | None,
    choice: Choice,
    *,
    transposed: bool,
) -> Product:
    rows, block = math.prod(x.shape[:-1]), layout.block[::-1] if transposed else layout.block
    is_unfolded = x.dim() == 2 and aligning.has_overlap(x)
    if is_unfolded or not prefers_vendor(block, layout.density, rows, choice):
        return SparseProduct(x, values, layout, activation, choice, transposed=transposed)
    product = vendor.VendorProduct(x, layout, transposed=transposed)
    return product if activation is None else lambda *given: UNFUSED[activation](product(*given))


def choose_sampled(a: Tensor, b: Tensor, layout: Layout, choice: Choice) -> Product:
    if aligning.has_overlap(b) or not prefers_vendor(
        layout.block, layout.density, b.shape[1], choice
    ):
        return SampledProduct(a, b, layout, choice)
    return vendor.VendorSampledProduct(a, layout)


def choose_matmul(a: Tensor, b: Tensor, alpha: float, choice: Choice) -> Product:
    if uses_triton_gemm(choice):
        return DenseProduct(a, b, alpha, choice)
    # Scaled before it is rounded, since the product alone may overflow 16 bits.
    return torch.mm if alpha == 1 else partial(torch.addmm, a.new_empty(()), beta=0, alpha=alpha)


def _make_readable(
    first: Tensor, second: Tensor, gate: Tensor | None, bias: Tensor | None
) -> tuple[Any, ...]:
    """The operands, in the forms that a `Product` takes."""
    if gate is not None:
        gate = gate.to(accumulator_dtype(first.dtype)).resolve_neg().contiguous()
    if bias is not None:
        bias = bias.resolve_neg().contiguous()
    return first.resolve_neg(), second.resolve_neg(), gate, bias


class _PreparedProduct(NamedTuple):
    product: Product
    spans: tuple[int, ...]
    needs_copies: bool

    def __call__(self, *operands: Tensor | None) -> Tensor:
        for operand, span in zip(operands, self.spans, strict=True):
            if operand is not None and not operand.is_meta:
                address(operand, span)
        return self.product(*(_make_readable(*operands) if self.needs_copies else operands))  # type: ignore[arg-type]


def _prepare(
    name: str, layout: Layout, rows: int, choose: Callable[..., Product], *given: Any
) -> _PreparedProduct:
    """`choose` takes the two readable operands and a `Choice`."""
    checked = [None if operand is None else detach_checked(operand) for operand in given]
    operands = _make_readable(*checked)  # type: ignore[arg-type]
    build = partial(choose, *operands[:2])
    choice = tuned.choose(tuned.sparse_class(name, given[0], layout, rows), build, operands)
    product = build(choice)
    if not isinstance(product, SparseProduct | SampledProduct):
        vendor.warn_of_thin_blocks(layout.block)
    needs_copies = any(
        new is not old for new, old in zip(_make_readable(*given), given, strict=True)
    )
    return _PreparedProduct(product, tuple(map(storage_span, given)), needs_copies)


def _prepare_linear(
    layout: Layout,
    x: Tensor,
    values: Tensor,
    gate: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    *,
    transposed: bool = False,
) -> _PreparedProduct:
    sizes = layout.shape, layout.block, layout.nnz
    checks.check_product(x, values, bias, gate, *sizes, transposed=transposed)
    check_activation(activation)

    def choose(x: Tensor, values: Tensor, choice: Choice) -> Product:
        return choose_linear(x, values, layout, activation, choice, transposed=transposed)

    name = "input_grad" if transposed else "forward"
    return _prepare(name, layout, math.prod(x.shape[:-1]), choose, x, values, gate, bias)


_prepare_transposed = partial(_prepare_linear, transposed=True)


def _prepare_sampled(
    layout: Layout, a: Tensor, b: Tensor, gate: Tensor | None, *_: None
) -> _PreparedProduct:
    checks.check_sampled(a, b, gate, shape=layout.shape, nnz=layout.nnz)

    def choose(a: Tensor, b: Tensor, choice: Choice) -> Product:
        return choose_sampled(a, b, layout, choice)

    return _prepare("sampled", layout, a.shape[1], choose, a, b, gate, None)


def _find_linear(
    x: Tensor,
    values: Tensor,
    layout: Layout,
    bias: Tensor | None,
    activation: str | None,
    gate: Tensor | None,
) -> _PreparedProduct:
    state = tuned.settings_for(x)
    return find_or_prepare(_prepare_linear, state, layout, x, values, gate, bias, activation)


def linear(
    x: Tensor,
    values: Tensor,
    layout: Layout,
    bias: Tensor | None,
    activation: str | None,
    gate: Tensor | None,
) -> Tensor:
    return _find_linear(x, values, layout, bias, activation, gate)(x, values, gate, bias)


def plain_linear(
    x: Tensor, values: Tensor, layout: Layout, bias: Tensor | None, activation: str | None
) -> Product | None:
    """What repeats `linear` for operands like these, once their storage has been checked."""
    prepared = _find_linear(x, values, layout, bias, activation, None)
    return None if prepared.needs_copies else prepared.product


def transposed_linear(dy: Tensor, values: Tensor, layout: Layout, gate: Tensor | None) -> Tensor:
    prepared = find_or_prepare(
        _prepare_transposed, tuned.settings_for(dy), layout, dy, values, gate
    )
    return prepared(dy, values, gate, None)


def sampled_matmul(a: Tensor, b: Tensor, layout: Layout, gate: Tensor | None) -> Tensor:
    prepared = find_or_prepare(_prepare_sampled, tuned.settings_for(a), layout, a, b, gate)
    return prepared(a, b, gate, None)


def matmul(a: Tensor, b: Tensor, alpha: float) -> Tensor | None:
    """None for a product that our kernel does not take."""
    rows = math.prod(a.shape[:-1])
    if b.dim() != 2 or a.dtype is torch.float64 or rows > MAX_GEMM_ROWS:
        return None
    operands = detach_checked(a).reshape(rows, a.shape[-1]), detach_checked(b)
    key = *map(signature, operands), alpha, tuned.settings_for(a)
    if (product := _matmuls.get(key)) is None:
        build = partial(choose_matmul, *operands, alpha)
        product = build(tuned.choose(tuned.dense_class(*operands), build, operands))
        if len(_matmuls) >= _MATMULS_KEPT:
            _matmuls.clear()
        _matmuls[key] = product
    return product(*operands).view(*a.shape[:-1], b.shape[1]).detach()
