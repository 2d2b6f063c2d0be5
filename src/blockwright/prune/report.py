"""What `sparsify` changed in a model, what it left, and why."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from blockwright.layout import Layout
from blockwright.nn.conv import sparse_class_of
from blockwright.nn.hf.experts import is_dense_experts
from blockwright.nn.io.saving import require_module
from blockwright.nn.layer import SparseLayer
from blockwright.nn.narrowing import ConstantOutput, changed_sizes, full_weights
from blockwright.nn.stacked import StackedLinear
from blockwright.prune.layers import find_layers, find_obstacle, find_routers

# Kept on each layer, so that it follows the layer into copies and into other models.
_NOTE = "_blockwright_note"
_LARGE_SHARE, _LARGE_VECTOR = 0.001, 1 << 16


def set_note(layer: nn.Module, note: str) -> None:
    vars(layer)[_NOTE] = note


def note_of(layer: nn.Module) -> str | None:
    return vars(layer).get(_NOTE)


@dataclass(frozen=True)
class LayerReport:
    """One layer's row in a `SparsityReport`.

    Attributes:
        name: The layer's first name in the model. It is empty if the layer is the model itself.
        block: The block shape as (outputs, inputs), or None for a dense layer.
        weights: The number of weights in the layer's dense form, without the bias, and before any
            heads or neurons were removed.
        kept_weights: How many of those are present. Padding in edge blocks does not count.
        note: How the layer was pruned, or why it was not.
        sparsity: The share of `weights` that is gone.
    """

    name: str
    block: tuple[int, int] | None
    weights: int
    kept_weights: int
    note: str

    @property
    def sparsity(self) -> float:
        return _share_removed(self.kept_weights, self.weights)


@dataclass(frozen=True, repr=False)
class SparsityReport:
    """How sparse a model is, layer by layer and as a whole. It prints as a table.

    Attributes:
        layers: A tuple with one report for each linear layer, convolution and set of experts, in
            the model's order.
        other_parameters: A report for each large parameter outside those, such as an embedding
            table. They stay dense. Large means a thousandth of the model or more.
        model_weights: The number of all the model's parameters, as if none had been pruned.
    """

    layers: tuple[LayerReport, ...]
    other_parameters: tuple[LayerReport, ...] = ()
    model_weights: int = 0

    @property
    def model_sparsity(self) -> float:
        """The share of all the model's weights that is gone."""
        gone = sum(layer.weights - layer.kept_weights for layer in self.layers)
        return gone / self.model_weights if self.model_weights else self.sparsity

    @property
    def sparsity(self) -> float:
        """The share of weights that are gone, over all these layers, the dense ones included."""
        return _share_removed(
            sum(layer.kept_weights for layer in self.layers),
            sum(layer.weights for layer in self.layers),
        )

    def to_dict(self) -> dict[str, Any]:
        """Convert the report to plain data, ready for JSON.

        Returns:
            A dict with `sparsity`, `model_sparsity`, `model_weights`, `layers` and
            `other_parameters`. The last two have a dict of each row's attributes.
        """
        shares = {"sparsity": self.sparsity, "model_sparsity": self.model_sparsity}
        tables = {
            key: [{**asdict(row), "sparsity": row.sparsity} for row in rows]
            for key, rows in {
                "layers": self.layers,
                "other_parameters": self.other_parameters,
            }.items()
        }
        return {**shares, "model_weights": self.model_weights, **tables}

    def __repr__(self) -> str:
        rows = [("layer", "weights", "block", "sparsity", "note")]
        for layer in self.layers + self.other_parameters:
            block = "dense" if layer.block is None else "{}x{}".format(*layer.block)
            name = layer.name or "(the model)"
            rows.append((name, f"{layer.weights:,}", block, f"{layer.sparsity:.1%}", layer.note))
        names, counts = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [
            f"{name:<{names}}  {count:>{counts}}  {block:>7}  {sparsity:>8}  {note}"
            for name, count, block, sparsity, note in rows
        ]
        sparse = sum(layer.sparsity > 0 for layer in self.layers)
        lines.append(
            f"{sparse} of {len(self.layers)} layers are sparse; "
            f"{self.sparsity:.1%} of all the layers' weights are gone, "
            f"which is {self.model_sparsity:.1%} of the model's {self.model_weights:,}"
        )
        return "\n".join(lines)


def sparsity_report(model: nn.Module) -> SparsityReport:
    """Describe each layer and large parameter: how sparse it is, or why it was left dense.

    Args:
        model: Any module, pruned or not.

    Returns:
        A report that prints as a table, and has `layers`, `model_sparsity` and `to_dict()`.

    Raises:
        TypeError: `model` is not a `torch.nn.Module`.
    """
    require_module(model)
    layers = find_layers(model)
    reports = {
        layer: _describe(name, layer)
        for name, layer in model.named_modules()
        if layer in layers or isinstance(layer, ConstantOutput)
    }
    parameters = {
        parameter: name
        for name, parameter in model.named_parameters()
        if not nn.parameter.is_lazy(parameter)
    }
    # A sparse layer's values may hold padding, so it counts by its row.
    sizes = {parameter: parameter.numel() for parameter in parameters}
    sizes |= {
        one.values: row.kept_weights for one, row in reports.items() if isinstance(one, SparseLayer)
    }
    total = sum(sizes.values()) + sum(row.weights - row.kept_weights for row in reports.values())
    described, routers = {p for layer in reports for p in layer.parameters()}, find_routers(model)
    others = []
    for parameter, name in parameters.items():
        is_large = sizes[parameter] >= max(
            total * _LARGE_SHARE, _LARGE_VECTOR * (parameter.dim() < 2)
        )
        if is_large and parameter not in described:
            owner = model.get_submodule(name.rpartition(".")[0])
            note = "router" if owner in routers else _explain_parameter(owner)
            others.append(LayerReport(name, None, sizes[parameter], sizes[parameter], note))
    return SparsityReport(tuple(reports.values()), tuple(others), total)


def _explain_parameter(owner: nn.Module) -> str:
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag):
        return "lookup table"
    if isinstance(owner, nn.LSTM):
        return "inside an nn.LSTM; see bw.nn.LSTM.from_dense"
    return f"belongs to a {type(owner).__name__}, which is no linear layer or convolution"


def _describe(name: str, layer: nn.Module) -> LayerReport:
    if (weights := full_weights(layer)) is None:
        return _describe_as_it_is(name, layer)
    if isinstance(layer, ConstantOutput):
        return LayerReport(name, None, weights, 0, "removed")
    report, sizes = _describe_as_it_is(name, layer), changed_sizes(layer)
    note = "narrowed to {out_features}x{in_features}".format(**sizes)
    return replace(report, weights=weights, note=f"{note}; {report.note}" if report.block else note)


def _describe_as_it_is(name: str, layer: nn.Module) -> LayerReport:
    note = note_of(layer) or find_obstacle(layer) or "not pruned"
    if isinstance(layer, StackedLinear):
        layout, sides = layer.layout, (layer.out_features, layer.in_features)
        note = note_of(layer) or ("not pruned" if layout.density == 1 else note)
        kept = _present_weights(layout, layer.experts, sides[0])
        return LayerReport(name, layout.block, layer.experts * math.prod(sides), kept, note)
    if isinstance(layer, SparseLayer):
        layout = layer.layout
        weights = layout.shape[0] * layout.shape[1] * layer._taps
        return LayerReport(
            name, layout.block, weights, _present_weights(layout) * layer._taps, note
        )
    sizes = vars(layer)
    if is_dense_experts(layer):
        weights = sum(parameter.numel() for parameter in layer.parameters() if parameter.dim() > 2)
    elif isinstance(layer, nn.MultiheadAttention):
        weights = layer.embed_dim * (2 * layer.embed_dim + layer.kdim + layer.vdim)
    elif isinstance(layer, nn.Linear):
        weights = layer.out_features * layer.in_features
    elif sparse_class_of(layer):
        channels = sizes["in_channels"] * sizes["out_channels"] // sizes["groups"]
        weights = channels * math.prod(sizes["kernel_size"])
    else:
        weights = sizes["nf"] * sizes["nx"]
    return LayerReport(name, None, weights, weights, note)


def _present_weights(layout: Layout, stacked: int = 1, rows: int | None = None) -> int:
    """The weights in present blocks, without the padding at the edges of each matrix of `rows`."""
    (rows, cols), (height, width) = (rows or layout.shape[0], layout.shape[1]), layout.block
    strips = layout.block_rows.astype(np.int64) % max(layout.grid[0] // stacked, 1)
    heights = np.minimum(height, rows - strips * height)
    widths = np.minimum(width, cols - layout.block_cols.astype(np.int64) * width)
    return int(heights @ widths)


def _share_removed(kept: int, total: int) -> float:
    return 1 - kept / total if total else 0.0
