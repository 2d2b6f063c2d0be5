"""Turning a dense layer and its statistics into the sparse layer that takes its place."""

import torch
from torch import Tensor, nn

from blockwright.layout import Layout
from blockwright.layout.geometry import Pair
from blockwright.nn import Linear
from blockwright.nn.conv import sparse_class_of
from blockwright.nn.layer import SparseLayer
from blockwright.prune.layers import bias_of, taps_of, weight_of, working_dtype
from blockwright.prune.refit import LeastSquaresProblem
from blockwright.prune.report import set_note
from blockwright.prune.scores import safe_scale
from blockwright.prune.statistics import InputStatistics

NOT_REACHED = "not reached by the calibration batches"


def working_parameters(layer: nn.Module) -> tuple[Tensor, Tensor | None]:
    weight, bias = weight_of(layer).detach(), bias_of(layer)
    dtype = working_dtype(weight)
    return weight.to(dtype), None if bias is None else bias.detach().to(dtype)


def block_of_taps(layer: nn.Module, block: Pair) -> Pair:
    """The part of the layer's `weight_of` that a block covers."""
    return block[0], block[1] * taps_of(layer)


def channel_scores(layer: nn.Module, scores: Tensor) -> Tensor:
    """From one for each of `weight_of`'s weights to one for each output and input."""
    if (taps := taps_of(layer)) == 1:
        return scores
    by_tap = torch.unflatten(scores / safe_scale(scores), 1, (-1, taps))
    return torch.linalg.vector_norm(by_tap, dim=2)  # type: ignore[no-any-return]


def make_sparse_layer(
    layer: nn.Module, weight: Tensor, bias: Tensor | None, layout: Layout, note: str
) -> SparseLayer:
    """A sparse layer with these numbers, and with the dtype, mode and trainability of `layer`."""
    old_weight, old_bias = layer.get_parameter("weight"), bias_of(layer)
    sparse: SparseLayer
    if conv := sparse_class_of(layer):
        sparse, by_tap = conv._empty_like(layer, layout), weight.reshape(*layout.shape, -1)
        sparse._materialize(sparse._pack_weight(by_tap.to(old_weight)), old_weight, bias)
    else:
        sparse = Linear.from_weight(weight.to(old_weight), bias, layout)
    sparse.values.requires_grad_(old_weight.requires_grad)
    if sparse.bias is not None and old_bias is not None:
        sparse.bias.requires_grad_(old_bias.requires_grad)
    set_note(sparse, note)
    return sparse.train(layer.training)


def check_finite(name: str, layer: nn.Module, *results: Tensor | None) -> None:
    if not all(result.isfinite().all() for result in results if result is not None):
        raise ValueError(
            f"refitting layer {name!r} overflows {weight_of(layer).dtype}: its calibration inputs "
            "are too large; check them, or use method='magnitude'"
        )


def build_least_squares(
    name: str, layer: nn.Module, inputs: InputStatistics
) -> LeastSquaresProblem:
    if not inputs.rows:
        raise ValueError(
            f"every calibration input of layer {name!r} holds NaN or infinity; "
            "the refit needs finite ones"
        )
    with torch.autocast(inputs.mean.device.type, enabled=False):
        problem = LeastSquaresProblem(*working_parameters(layer), inputs)
    check_finite(name, layer, problem.importance())
    return problem


def refit_layer(
    name: str, layer: nn.Module, problem: LeastSquaresProblem, layout: Layout
) -> SparseLayer:
    dense, inputs = weight_of(layer), problem.inputs
    with torch.autocast(dense.device.type, enabled=False):
        weight, bias = problem.solve(layout, taps_of(layer))
    check_finite(name, layer, weight.to(dense), None if bias is None else bias.to(dense))
    note = f"refitted on {inputs.rows:,} {'patches' if sparse_class_of(layer) else 'rows'}"
    if inputs.non_finite_rows:
        note += f", without {inputs.non_finite_rows:,} that were not finite"
    return make_sparse_layer(layer, weight, bias, layout, note)
