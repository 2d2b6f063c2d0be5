"""Pruning a trained model in one step."""

import numbers
from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor, nn

from blockwright.layout import Layout
from blockwright.layout.geometry import BlockLike, Pair, as_block
from blockwright.nn import Linear
from blockwright.prune.calibration import Batch, check_calibration, observe
from blockwright.prune.layers import weight_of, working_dtype
from blockwright.prune.refit import LeastSquares
from blockwright.prune.report import leave_note
from blockwright.prune.scores import strongest_blocks
from blockwright.prune.selection import Patterns, Selection, select
from blockwright.prune.statistics import InputStatistics
from blockwright.prune.surgery import Surgery

Model = TypeVar("Model", bound=nn.Module)

_METHODS = ("magnitude", "least_squares")


def sparsify(
    model: Model,
    sparsity: float,
    *,
    block: BlockLike = (16, 1),
    calibration: Iterable[Batch] | None = None,
    method: str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
) -> Model:
    """Remove the share `sparsity` of each linear layer's blocks, in place, and return `model`.

    `calibration` holds batches of typical input, each a tensor, or a tuple or dict of the model's
    arguments. With it, `method` defaults to "least_squares", which scores weights by the spread
    of their inputs and refits those that stay. Without it, `method` is "magnitude".

    `include` and `exclude` are shell-style patterns for the names of layers, or of modules that
    hold them. Output heads and tied weights stay dense unless `include` matches them.
    `sparsity_report` says what happened to each layer. After an error, the model is as it was.
    """
    _check_arguments(model, sparsity, calibration, method)
    block = as_block(block)
    with torch.inference_mode(False), Surgery(model) as surgery:
        selection = select(model, surgery, include, exclude)
        _check_selection(model, selection)
        if calibration is None or method == "magnitude":
            pruned = {
                layer: _by_magnitude(layer, float(sparsity), block)
                for layer in selection.chosen.values()
            }
        else:
            pruned = _by_least_squares(model, selection, float(sparsity), block, calibration)
        _install(model, surgery, selection, pruned)
    return model


def _check_arguments(model: object, sparsity: object, calibration: object, method: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if isinstance(sparsity, bool) or not isinstance(sparsity, numbers.Real):
        raise TypeError(f"sparsity must be a number in [0, 1), got {sparsity!r}")
    if not 0 <= float(sparsity) < 1:
        raise ValueError(f"sparsity must be in [0, 1), such as 0.5 for half, got {sparsity!r}")
    if method is not None and method not in _METHODS:
        raise ValueError(f"method must be None or one of {_METHODS}, got {method!r}")
    if calibration is not None:
        check_calibration(calibration)
    elif method == "least_squares":
        raise ValueError("method 'least_squares' needs calibration batches, got None")


def _check_selection(model: nn.Module, selection: Selection) -> None:
    if not selection.chosen:
        reasons = Counter(selection.left.values())
        found = ", ".join(f"{reason}: {count}" for reason, count in reasons.items())
        advice = "; name heads and tied layers in include to prune them"
        raise ValueError(
            f"{type(model).__name__} has nothing to prune "
            f"({found or 'no nn.Linear, Conv1D or nn.MultiheadAttention'})"
            + (advice if reasons.keys() & {"output head", "tied weights"} else "")
        )
    for name, layer in selection.chosen.items():
        for part, parameter in layer.named_parameters():
            if not parameter.isfinite().all():
                raise ValueError(
                    f"the {part} of layer {name!r} holds NaN or infinity; pruning needs finite ones"
                )


def _by_magnitude(layer: nn.Module, sparsity: float, block: Pair) -> Linear:
    weight, bias = _working_parameters(layer)
    layout = strongest_blocks(weight, block, sparsity, balanced=False)
    return _replacement(layer, weight, bias, layout, "pruned by magnitude")


def _by_least_squares(
    model: nn.Module, selection: Selection, sparsity: float, block: Pair, batches: Iterable[Batch]
) -> dict[nn.Module, Linear]:
    pruned = {}
    for name, inputs in observe(model, selection.chosen, batches):
        layer = selection.chosen[name]
        if inputs is None or not (inputs.rows or inputs.non_finite_rows):
            # Its parent may read its weight instead, and nothing says which blocks matter.
            selection.left[layer] = "not reached by the calibration batches"
        else:
            pruned[layer] = _refitted(name, layer, inputs, sparsity, block)
        del inputs  # before the next layers' statistics are gathered
    if not pruned:
        raise ValueError(
            f"the calibration batches reached none of the {len(selection.chosen)} layers to prune; "
            "they must hold tokens that are not padding, and make the model call those layers"
        )
    return pruned


def _refitted(
    name: str, layer: nn.Module, inputs: InputStatistics, sparsity: float, block: Pair
) -> Linear:
    if not inputs.rows:
        raise ValueError(
            f"every calibration input of layer {name!r} holds NaN or infinity; "
            "the refit needs finite ones"
        )
    dense = weight_of(layer)
    with torch.autocast(dense.device.type, enabled=False):
        problem = LeastSquares(*_working_parameters(layer), inputs)
        # On DistilBERT at 50%, balancing raised held-out accuracy from 91.3% to 95.3%.
        layout = strongest_blocks(problem.importance(), block, sparsity, balanced=True)
        weight, bias = problem.solve(layout)
    results = [problem.importance(), weight.to(dense), None if bias is None else bias.to(dense)]
    if not all(result.isfinite().all() for result in results if result is not None):
        raise ValueError(
            f"refitting layer {name!r} overflows {dense.dtype}: its calibration inputs are too "
            "large; check them, or use method='magnitude'"
        )
    note = f"refitted on {inputs.rows:,} rows"
    if inputs.non_finite_rows:
        note += f", without {inputs.non_finite_rows:,} that were not finite"
    return _replacement(layer, weight, bias, layout, note)


def _working_parameters(layer: nn.Module) -> tuple[Tensor, Tensor | None]:
    weight, bias = weight_of(layer).detach(), layer._parameters.get("bias")
    dtype = working_dtype(weight)
    return weight.to(dtype), None if bias is None else bias.detach().to(dtype)


def _replacement(
    layer: nn.Module, weight: Tensor, bias: Tensor | None, layout: Layout, note: str
) -> Linear:
    """A sparse layer with these numbers, and with the dtype, mode and trainability of `layer`."""
    old_weight, old_bias = layer.get_parameter("weight"), layer._parameters.get("bias")
    sparse = Linear.from_weight(weight.to(old_weight), bias, layout)
    sparse.values.requires_grad_(old_weight.requires_grad)
    if sparse.bias is not None and old_bias is not None:
        sparse.bias.requires_grad_(old_bias.requires_grad)
    leave_note(sparse, note)
    return sparse.train(layer.training)


def _install(
    model: nn.Module, surgery: Surgery, selection: Selection, pruned: dict[nn.Module, Linear]
) -> None:
    left = dict(selection.left)
    for attention in selection.opened:
        projections = list(attention.children())
        if pruned.keys().isdisjoint(projections):
            reason = ", ".join(dict.fromkeys(left.pop(projection) for projection in projections))
            left[surgery.restore(attention)] = reason
    for layer, sparse in pruned.items():
        surgery.replace(layer, sparse)
    for layer, reason in left.items():
        if not isinstance(layer, Linear):
            leave_note(layer, reason)
