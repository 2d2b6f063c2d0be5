"""Linear layers that are split among the ranks of a mesh, by their outputs or by their inputs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from blockwright.core.integers import ceil_div
from blockwright.distributed import exchanges, splits
from blockwright.interop.ranks import Ranks
from blockwright.layout import Layout
from blockwright.layout.arrays import input_major
from blockwright.layout.geometry import Pair
from blockwright.nn import Linear
from blockwright.nn.dense import copy_parameter, dense_linear, dense_weight
from blockwright.nn.hooks import replicas
from blockwright.nn.layer import replace_data
from blockwright.ops.activations import UNFUSED

ParameterSlices = dict[str, tuple[int, list[Tensor]]]
"""For each parameter that is split: along which axis, and every rank's indices."""


def mesh_ranks(mesh: DeviceMesh) -> Ranks:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f"mesh has {mesh.ndim} dimensions; pick one, as in mesh['tensor']")
    return Ranks(mesh.get_group())


def _layout_if_sparse(layer: nn.Module) -> Layout | None:
    return layer.layout if isinstance(layer, Linear) else None


def _weight_shape(layer: Any) -> Pair:
    if isinstance(layer, Linear):
        return layer.out_features, layer.in_features
    if (weight := dense_weight(layer)) is None:
        raise TypeError(
            f"only a linear layer, sparse or dense, can be split; got {type(layer).__name__}"
        )
    return weight.shape[0], weight.shape[1]


def block_side(layer: nn.Module, axis: int) -> int:
    return layer.layout.block[axis] if isinstance(layer, Linear) else 1


class FeatureSplit:
    """Which rank owns each unit of features, for some layers that must be cut alike.

    Each of `cuts` is a layer, the axis to cut, and the features in one unit. `other_costs` is any
    further work that goes with each unit, counted in weights.
    """

    def __init__(
        self,
        cuts: Sequence[tuple[nn.Module, int, int]],
        ranks: Ranks,
        other_costs: NDArray[Any] | None = None,
    ) -> None:
        first, axis, width = cuts[0]
        self.ranks, self.units = ranks, ceil_div(_weight_shape(first)[axis], width)
        self._other_costs = np.zeros(self.units) if other_costs is None else other_costs
        replicas.require_same_layouts(nn.ModuleList(layer for layer, *_ in cuts), ranks)
        if self.units < ranks.size:
            raise ValueError(
                f"this layer has {self.units} runs of {width} features that must stay "
                f"together, which is too few for {ranks.size} ranks"
            )
        self.balance((_layout_if_sparse(m) or _weight_shape(m), *cut) for m, *cut in cuts)

    def balance(self, cuts: Iterable[Any]) -> None:
        """Choose `owners`. In these cuts a layer is its layout, or its shape if it is dense."""
        weights = (splits.count_weights(self.units, *cut) for cut in cuts)
        self.owners = splits.assign_units(sum(weights, self._other_costs), self.ranks.size)


class SplitLinear(nn.Module):
    """What `ColumnParallel` and `RowParallel` share.

    Args:
        layer: A `bw.nn.Linear`, a `torch.nn.Linear` or a transformers `Conv1D`. Every rank passes
            the same layer, which is not changed.
        mesh: A one-dimensional `DeviceMesh` of the ranks. Of a larger mesh, pass one dimension, as
            in `mesh["tensor"]`.

    Attributes:
        local: This rank's part. It is an ordinary layer, so a pruner works on each part apart.
        in_features, out_features: The sizes of the whole layer.

    Raises:
        TypeError: `layer` is not a linear layer, or `mesh` is not a `DeviceMesh`.
        ValueError: `mesh` has several dimensions, the ranks' layouts differ, or there are more
            ranks than block rows or block columns to share out. `RowParallel` also refuses a layer
            with weight normalisation.
    """

    _axis: ClassVar[int]
    local: Any

    def __init__(self, layer: nn.Module, mesh: DeviceMesh) -> None:
        super().__init__()
        width = block_side(layer, self._axis)
        split = FeatureSplit([(layer, self._axis, width)], mesh_ranks(mesh))
        self._copy_part(layer, split, width, is_paired=False)

    def _copy_part(self, layer: Any, split: FeatureSplit, width: int, is_paired: bool) -> None:
        self.out_features, self.in_features = _weight_shape(layer)
        self._split, self._width, self._ranks = split, width, split.ranks
        self._is_paired = is_paired
        self._find_features()
        if getattr(layer, "gain", None) is not None and self._axis:
            raise ValueError("remove weight normalisation first: a rank would see part of a row")
        layout = _layout_if_sparse(layer)
        slices = self._parameter_slices(layout)

        def copy_slice(name: str) -> Any:
            whole = dense_weight(layer) if name == "weight" else getattr(layer, name, None)
            if whole is None or name not in slices:
                return None
            dim, indices = slices[name]
            part = whole.detach().index_select(dim, indices[self._ranks.rank].to(whole.device))
            return nn.Parameter(input_major(part) if part.ndim == 3 else part, whole.requires_grad)

        if layout is None:
            self.local = dense_linear(copy_slice("weight"), copy_slice("bias"))
        else:
            part, activation = self._local_layout(layout), None if self._axis else layer.activation
            self.local = Linear(
                *part.shape[::-1], part, False, activation=activation, device="meta"
            )
            for name in ("values", "bias", "gain"):
                setattr(self.local, name, copy_slice(name))
            self.local._write_indices(part)
        replicas.register_part(self.local, self._ranks)
        self.train(layer.training)

    def _find_features(self) -> None:
        total = (self.out_features, self.in_features)[self._axis]
        by_rank = (np.flatnonzero(self._split.owners == rank) for rank in range(self._ranks.size))
        self._features = [
            torch.from_numpy(splits.features_of(units, self._width, total)) for units in by_rank
        ]

    @property
    def features(self) -> Tensor:
        """The indices of this rank's outputs in a `ColumnParallel`, or inputs in a `RowParallel`.
        They need not be neighbours, and ranks may have different numbers of them."""
        return self._features[self._ranks.rank]

    def _local_layout(self, whole: Layout) -> Layout:
        return splits.select_part(whole, self._axis, self.features.numpy())[0]

    def _parameter_slices(self, whole: Layout | None) -> ParameterSlices:
        """For a whole layer of this layout, which is None if the layer is dense."""
        slices = {} if self._axis else dict.fromkeys(("bias", "gain"), (0, self._features))
        if whole is None:
            return slices | {"weight": (self._axis, self._features)}
        parts = (splits.select_part(whole, self._axis, index.numpy()) for index in self._features)
        return slices | {"values": (0, [torch.from_numpy(blocks) for _, blocks in parts])}

    def _gather_layout(self) -> Layout | None:
        """The whole layer's layout. A collective, since each rank may have pruned its part."""
        if not isinstance(self.local, Linear):
            return None
        features = [index.numpy() for index in self._features]
        return splits.join_parts(self._ranks.from_each(self.local.layout), self._axis, features)

    def _resize(self, whole: Layout | None) -> None:
        """Follow the split, for a whole layer of this layout. Values are then to be loaded."""
        self._find_features()
        slices, local = self._parameter_slices(whole), self.local
        for name, parameter in local.named_parameters():
            shape, (dim, indices) = list(parameter.shape), slices[name]
            shape[dim] = len(indices[self._ranks.rank])
            if name != "values":
                replace_data(parameter, parameter.new_zeros(shape))
        setattr(local, ("out_features", "in_features")[self._axis], len(self.features))
        if whole is not None:
            part = self._local_layout(whole)
            local._shape = part.shape
            local._switch_layout(part)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"rank={self._ranks.rank} of {self._ranks.size}"
        )


class ColumnParallel(SplitLinear):
    """A linear layer whose outputs are shared out among the ranks of a mesh.

    Each rank keeps a copy of some block rows. These go, largest first, to whichever rank has the
    fewest blocks. The forward pass gathers the outputs, and the backward pass makes one sum.
    """

    _axis = 0

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer. Every rank calls this, with the same input.

        Args:
            x: The input, `[..., in_features]`.

        Returns:
            What the whole layer gives. A layer from `split_pair` gives only its `features`.
        """
        y: Tensor = self.local(exchanges.share_input(x, self._ranks))
        return y if self._is_paired else exchanges.gather_features(y, self._features, self._ranks)


class RowParallel(SplitLinear):
    """A linear layer whose inputs are shared out among the ranks of a mesh.

    Each rank keeps a copy of some block columns. These go, largest first, to whichever rank has the
    fewest blocks. The forward pass sums the outputs, and the backward pass makes one gather.

    Attributes:
        bias, activation: Those of the whole layer, or None. Every rank applies them after the sum.
    """

    _axis = 1
    bias: nn.Parameter | None

    def _copy_part(self, layer: Any, split: FeatureSplit, width: int, is_paired: bool) -> None:
        super()._copy_part(layer, split, width, is_paired)
        self.activation = getattr(layer, "activation", None)
        self.register_parameter("bias", copy_parameter(layer.bias))

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer. Every rank calls this, with the same input.

        Args:
            x: The input, `[..., in_features]`. A layer from `split_pair` takes only its `features`.

        Returns:
            What the whole layer gives.

        Raises:
            TypeError: `x` is not a tensor.
            ValueError: Its last axis has the wrong size.
        """
        if not self._is_paired:
            if not isinstance(x, Tensor):
                raise TypeError(f"x must be a tensor, got {type(x).__name__}")
            if x.shape[-1:] != (size := self.in_features,):
                raise ValueError(f"x has shape {tuple(x.shape)}, but needs [..., {size}]")
            x = exchanges.select_features(x, self._features, self._ranks)
        y = exchanges.sum_outputs(self.local(x), self._ranks)
        y = y if self.bias is None else y + self.bias.to(y.dtype)
        return y if self.activation is None else UNFUSED[self.activation](y)


def make_paired_layer(layer: nn.Module, axis: int, width: int, split: FeatureSplit) -> SplitLinear:
    """A layer whose split side is never gathered, because its neighbour there is cut alike."""
    cls = (ColumnParallel, RowParallel)[axis]
    paired = cls.__new__(cls)
    nn.Module.__init__(paired)
    paired._copy_part(layer, split, width, is_paired=True)
    return paired


def split_pair(*layers: nn.Module, mesh: DeviceMesh) -> list[nn.Module]:
    """Split a feed-forward network among ranks by its hidden units, so that it needs just one sum.

    Between the layers, each rank has only its own hidden units, so only elementwise functions may
    come there. Every rank passes the same layers, and later the same inputs.

    Args:
        *layers: The linear layers that write the hidden units, such as `up` and `gate`, and then
            the one that reads them. They may be sparse or dense, and are not changed.
        mesh: A one-dimensional `DeviceMesh` of the ranks.

    Returns:
        The layers' replacements, in order: a `ColumnParallel` for each but the last, and a
        `RowParallel` for that.

    Raises:
        TypeError: A layer is not a linear layer, or `mesh` is not a `DeviceMesh`.
        ValueError: There are fewer than two layers, they disagree on the number of hidden units, or
            `ColumnParallel` or `RowParallel` would refuse one of them.
    """
    if len(layers) < 2:
        raise ValueError(
            "give the layers that write the hidden units, then the one that reads them"
        )
    axes = [0] * (len(layers) - 1) + [1]
    sizes = [_weight_shape(layer)[axis] for layer, axis in zip(layers, axes, strict=True)]
    if len(set(sizes)) > 1:
        raise ValueError(f"the layers must agree on the number of hidden units, got {sizes}")
    width = math.lcm(*map(block_side, layers, axes))
    cuts = [(layer, axis, width) for layer, axis in zip(layers, axes, strict=True)]
    split = FeatureSplit(cuts, mesh_ranks(mesh))
    return [make_paired_layer(*cut, split) for cut in cuts]


def resplit(
    layers: Mapping[str, SplitLinear],
    layouts: Mapping[str, Layout],
    owners: Mapping[str, list[int]],
) -> None:
    """Resize split layers for these whole layouts, keeping `owners` if they fit the mesh."""
    groups: dict[FeatureSplit, dict[str, SplitLinear]] = {}
    for name, layer in layers.items():
        groups.setdefault(layer._split, {})[name] = layer
    for split, members in groups.items():
        stored = np.array(owners.get(next(iter(members)), ()), np.int64)
        if len(stored) == split.units and stored.max() + 1 == split.ranks.size:
            split.owners = stored
        else:
            split.balance(
                (layouts.get(name, (m.out_features, m.in_features)), m._axis, m._width)
                for name, m in members.items()
            )
        for name, layer in members.items():
            layer._resize(layouts.get(name))
