"""What `sparsify` changed in a model, what it left, and why."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from blockwright.layout import Layout
from blockwright.nn.conv import sparse_class_of
from blockwright.nn.io.saving import require_module
from blockwright.nn.layer import SparseLayer
from blockwright.nn.narrowing import ConstantOutput, changed_sizes, full_weights
from blockwright.prune.layers import find_layers, find_obstacle

# Kept on each layer, so that it follows the layer into copies and into other models.
_NOTE = "_blockwright_note"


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
    """How sparse each of a model's linear layers and convolutions is. It prints as a table.

    Attributes:
        layers: A tuple with one report for each layer, in the model's order.
    """

    layers: tuple[LayerReport, ...]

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
            A dict with `sparsity` and `layers`, which has a dict of each layer's attributes.
        """
        layers = [{**asdict(layer), "sparsity": layer.sparsity} for layer in self.layers]
        return {"sparsity": self.sparsity, "layers": layers}

    def __repr__(self) -> str:
        rows = [("layer", "weights", "block", "sparsity", "note")]
        for layer in self.layers:
            block = "dense" if layer.block is None else "{}x{}".format(*layer.block)
            name = layer.name or "(the model)"
            rows.append((name, f"{layer.weights:,}", block, f"{layer.sparsity:.1%}", layer.note))
        names, counts = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [
            f"{name:<{names}}  {count:>{counts}}  {block:>7}  {sparsity:>8}  {note}"
            for name, count, block, sparsity, note in rows
        ]
        sparse = sum(layer.block is not None or layer.sparsity > 0 for layer in self.layers)
        lines.append(
            f"{sparse} of {len(self.layers)} layers are sparse; "
            f"{self.sparsity:.1%} of their weights are gone"
        )
        return "\n".join(lines)


def sparsity_report(model: nn.Module) -> SparsityReport:
    """Describe each linear layer and convolution: how sparse it is, or why it was left dense.

    Args:
        model: Any module, pruned or not.

    Returns:
        A report that prints as a table, and has `layers`, `sparsity` and `to_dict()`.

    Raises:
        TypeError: `model` is not a `torch.nn.Module`.
    """
    require_module(model)
    layers = find_layers(model)
    return SparsityReport(
        tuple(
            _describe(name, layer)
            for name, layer in model.named_modules()
            if layer in layers or isinstance(layer, ConstantOutput)
        )
    )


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
    if isinstance(layer, SparseLayer):
        layout = layer.layout
        weights = layout.shape[0] * layout.shape[1] * layer._taps
        return LayerReport(
            name, layout.block, weights, _present_weights(layout) * layer._taps, note
        )
    sizes = vars(layer)
    if isinstance(layer, nn.MultiheadAttention):
        weights = layer.embed_dim * (2 * layer.embed_dim + layer.kdim + layer.vdim)
    elif isinstance(layer, nn.Linear):
        weights = layer.out_features * layer.in_features
    elif sparse_class_of(layer):
        channels = sizes["in_channels"] * sizes["out_channels"] // sizes["groups"]
        weights = channels * math.prod(sizes["kernel_size"])
    else:
        weights = sizes["nf"] * sizes["nx"]
    return LayerReport(name, None, weights, weights, note)


def _present_weights(layout: Layout) -> int:
    """The weights in present blocks, without the padding at the matrix's edges."""
    (rows, cols), (height, width) = layout.shape, layout.block
    heights = np.minimum(height, rows - layout.block_rows.astype(np.int64) * height)
    widths = np.minimum(width, cols - layout.block_cols.astype(np.int64) * width)
    return int(heights @ widths)


def _share_removed(kept: int, total: int) -> float:
    return 1 - kept / total if total else 0.0
