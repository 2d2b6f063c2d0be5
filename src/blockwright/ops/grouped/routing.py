"""Sending each token through the experts that it chose. Nothing here waits for a GPU."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from blockwright.ops import library
from blockwright.ops.grouped.operators import INDICES, GroupedWeight, grouped_linear

# Inference takes so many rows at a time. The system would zero the pages of larger results anew on
# each call: that costs 64 experts of 512 x 1024 a fifth of their speed on Zen 5.
_ROWS_AT_ONCE = 2048


def _is_cpu_inference(x: Tensor) -> bool:
    return x.is_cpu and not (torch.is_grad_enabled() or torch.compiler.is_compiling())


class Routes(NamedTuple):
    """A batch's choices, [tokens, top_k], in the order of their experts."""

    experts: Tensor
    """The expert of each sorted row."""
    order: Tensor
    """Each sorted row's place among the flattened choices."""
    places: Tensor
    """[tokens, top_k]: each choice's sorted row."""
    offsets: Tensor

    def sort(self, x: Tensor) -> Tensor:
        """From [tokens, 1 or top_k, features] to a row for each choice."""
        top_k = self.places.shape[1]
        # On a GPU, the gradients of a row that is picked twice would be summed in any order.
        if x.shape[1] == 1 and x.is_cpu:
            return x[:, 0].index_select(0, self.order // top_k)
        return x.expand(-1, top_k, -1).flatten(0, 1).index_select(0, self.order)

    def unsort(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.places.flatten()).view(*self.places.shape, rows.shape[1])

    def mix(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Each token's rows, summed with these weights."""
        if _is_cpu_inference(rows) and rows.dtype == weights.dtype == torch.float32:
            return F.embedding_bag(self.places, rows, mode="sum", per_sample_weights=weights)
        return _sum_choices(self.unsort(rows), weights)


def _sum_choices(results: Tensor, weights: Tensor) -> Tensor:
    return (results * weights[..., None]).sum(1).to(results.dtype)


def find_routes(choices: Tensor, experts: int) -> Routes:
    chosen, order = choices.flatten().long().sort(stable=True)
    offsets = torch.searchsorted(chosen, torch.arange(experts + 1, device=chosen.device))
    return Routes(chosen, order, order.argsort().view(choices.shape), offsets)


def _multiply_by_choices(
    x: Tensor, values: Tensor, choices: Tensor, *matrix: Sequence[int]
) -> Tensor:
    weight = GroupedWeight(values, *matrix)  # type: ignore[arg-type]
    routes = find_routes(choices, weight.shape[0])
    return routes.unsort(grouped_linear(routes.sort(x), weight, routes.offsets))


_routed_linear = library.define_composite(
    f"routed_linear(Tensor x, Tensor values, Tensor choices, {INDICES}) -> Tensor",
    _multiply_by_choices,
)


def routed_linear(x: Tensor, weight: GroupedWeight, choices: Tensor) -> Tensor:
    """From [tokens, 1 or top_k, in] to [tokens, top_k, out], as one operator for export to see."""
    values, *matrix = weight
    return _routed_linear(x, values, choices, *matrix)


class ExpertLayer(NamedTuple):
    weight: GroupedWeight
    bias: Tensor | None
    """[experts, out]"""
    outs: int
    """The weight may have more, to fill its blocks."""

    def finish(self, products: Tensor, experts: Tensor) -> Tensor:
        y = products if products.shape[-1] == self.outs else products[..., : self.outs]
        if self.bias is None:
            return y
        # A choice of no expert gets one of two rows of zeros.
        biases = F.embedding(experts.clamp(-1, len(self.bias)) + 1, F.pad(self.bias, (0, 0, 1, 1)))
        return y + biases[..., : self.outs].to(y.dtype)


def run_experts(
    x: Tensor,
    choices: Tensor,
    weights: Tensor,
    layers: tuple[ExpertLayer, ExpertLayer],
    activate: Callable[[Tensor], Tensor],
) -> Tensor:
    """For `x` of [tokens, features], and its choices of experts with their weights."""
    if not all(isinstance(one, Tensor) for one in (x, choices, weights)):
        raise TypeError("the experts take x, choices and weights as tensors")
    (up, down), is_matrix = layers, x.dim() == choices.dim() == 2
    if not is_matrix or weights.shape != choices.shape or choices.shape[0] != x.shape[0]:
        raise ValueError(
            "the experts take x of [tokens, features], and choices and weights of [tokens, top_k]; "
            f"got {tuple(x.shape)}, {tuple(choices.shape)} and {tuple(weights.shape)}"
        )
    if choices.is_floating_point() or choices.dtype == torch.bool:
        raise TypeError(f"choices must be the numbers of experts, got {choices.dtype}")
    if torch.compiler.is_exporting():  # a program needs to see that each token is treated alone
        hidden = activate(up.finish(routed_linear(x[:, None], up.weight, choices), choices))
        results = down.finish(routed_linear(hidden, down.weight, choices), choices)
        return _sum_choices(results, weights)
    routes = find_routes(choices, up.weight.shape[0])

    def apply_both(rows: Tensor, experts: Tensor, offsets: Tensor) -> Tensor:
        hidden = activate(up.finish(grouped_linear(rows, up.weight, offsets), experts))
        return down.finish(grouped_linear(hidden, down.weight, offsets), experts)

    rows = routes.sort(x[:, None])
    if not _is_cpu_inference(x) or len(rows) <= _ROWS_AT_ONCE:
        return routes.mix(apply_both(rows, routes.experts, routes.offsets), weights)
    parts = zip(rows.split(_ROWS_AT_ONCE), routes.experts.split(_ROWS_AT_ONCE), strict=True)
    outputs = [
        apply_both(part, experts, (routes.offsets - number * _ROWS_AT_ONCE).clamp(0, len(part)))
        for number, (part, experts) in enumerate(parts)
    ]
    return routes.mix(torch.cat(outputs), weights)
