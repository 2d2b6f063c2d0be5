"""Linear layers that are split among the ranks of a mesh, by their outputs or by their inputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from blockwright.core.integers import ceil_div
from blockwright.distributed import exchanges, splits
from blockwright.distributed.splits import Numbers
from blockwright.interop.ranks import Ranks
from blockwright.layout import Layout
from blockwright.layout.arrays import input_major
from blockwright.nn import Linear
from blockwright.nn.dense import dense_linear, dense_weight
from blockwright.nn.hooks import replicas
from blockwright.nn.layer import replace_data
from blockwright.ops.activations import UNFUSED

Cuts = dict[str, tuple[int, list[Tensor]]]
"""For each parameter that is split: along which axis, and every rank's indices."""


def mesh_ranks(mesh: DeviceMesh) -> Ranks:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f"mesh has {mesh.ndim} dimensions; pick one, as in mesh['tensor']")
    return Ranks(mesh.get_group())


def layout_if_sparse(layer: nn.Module) -> Layout | None:
    return layer.layout if isinstance(layer, Linear) else None


def shape_of(layer: Any) -> tuple[int, int]:
    if isinstance(layer, Linear):
        return layer.out_features, layer.in_features
    if (weight := dense_weight(layer)) is None:
        raise TypeError(
            f"only a linear layer, sparse or dense, can be split; got {type(layer).__name__}"
        )
    return weight.shape[0], weight.shape[1]


def _side(layer: nn.Module, axis: int) -> int:
    return layer.layout.block[axis] if isinstance(layer, Linear) else 1


class Split:
    """Which rank has each unit of features, for some layers that must be cut alike.

    Each of `cuts` is a layer, its axis, and its features to a unit. `other_costs` are those of work
    that goes with a unit, in weights.
    """

    def __init__(
        self,
        cuts: Sequence[tuple[nn.Module, int, int]],
        ranks: Ranks,
        other_costs: NDArray[Any] | None = None,
    ) -> None:
        self.ranks, self.units = ranks, ceil_div(shape_of(cuts[0][0])[cuts[0][1]], cuts[0][2])
        self._other_costs = np.zeros(self.units) if other_costs is None else other_costs
        replicas.require_same_layouts(nn.ModuleList(layer for layer, *_ in cuts), ranks)
        if self.units < ranks.size:
            raise ValueError(
                f"this layer has {self.units} runs of {cuts[0][2]} features that must stay "
                f"together, which is too few for {ranks.size} ranks"
            )
        self.owners = self.balanced(
            [(layout_if_sparse(own) or shape_of(own), *cut) for own, *cut in cuts]
        )

    def balanced(self, cuts: Sequence[Any]) -> Numbers:
        """Here each layer is its layout, or its shape if it is dense."""
        costs = self._other_costs.copy()
        for form, axis, width in cuts:
            is_sparse = isinstance(form, Layout)
            costs += (
                splits.weights_by_unit(form, axis, width, self.units)
                if is_sparse
                else width * form[1 - axis]
            )
        return splits.balanced(costs, self.ranks.size)

    def units_of(self, rank: int) -> Numbers:
        return np.flatnonzero(self.owners == rank)


class SplitLinear(nn.Module):
    """`local` is this rank's part, an ordinary layer. `features` are its outputs, or its inputs."""

    _axis: ClassVar[int]
    local: Any
    _is_paired: bool

    def _take(self, layer: Any, split: Split, width: int) -> None:
        self.out_features, self.in_features = shape_of(layer)
        self._split, self._width, self._ranks = split, width, split.ranks
        self._find_features()
        if getattr(layer, "gain", None) is not None and self._axis:
            raise ValueError("remove weight normalisation first: a rank would see part of a row")
        layout, rank = layout_if_sparse(layer), self._ranks.rank
        cuts = self._cuts(layout)

        def part(name: str) -> Any:
            whole = dense_weight(layer) if name == "weight" else getattr(layer, name, None)
            if whole is None or name not in cuts:
                return None
            dim, indices = cuts[name]
            own = whole.detach().index_select(dim, indices[rank].to(whole.device))
            return nn.Parameter(input_major(own) if own.ndim == 3 else own, whole.requires_grad)

        if layout is None:
            self.local = dense_linear(part("weight"), part("bias"))
        else:
            own = self._part_of(layout)
            activation = None if self._axis else layer.activation
            self.local = Linear(*own.shape[::-1], own, False, activation=activation, device="meta")
            self.local.values, self.local.bias, self.local.gain = map(
                part, ("values", "bias", "gain")
            )
            self.local._write_indices(own)
        replicas.register_part(self.local, self._ranks)
        self.train(layer.training)

    def _find_features(self) -> None:
        total = (self.out_features, self.in_features)[self._axis]
        units = map(self._split.units_of, range(self._ranks.size))
        self._features = [
            torch.from_numpy(splits.features_of(own, self._width, total)) for own in units
        ]

    @property
    def features(self) -> Tensor:
        return self._features[self._ranks.rank]

    def _part_of(self, layout: Layout) -> Layout:
        return splits.part_of(layout, self._axis, self.features.numpy())[0]

    def _cuts(self, layout: Layout | None) -> Cuts:
        """For a whole layer of this layout."""
        found: Cuts = {} if self._axis else dict.fromkeys(("bias", "gain"), (0, self._features))
        if layout is None:
            return found | {"weight": (self._axis, self._features)}
        own = (splits.part_of(layout, self._axis, own.numpy())[1] for own in self._features)
        return found | {"values": (0, list(map(torch.from_numpy, own)))}

    def _whole_layout(self) -> Layout | None:
        """A collective, since each rank may have pruned its part."""
        if not isinstance(self.local, Linear):
            return None
        features = [own.numpy() for own in self._features]
        return splits.whole_of(self._ranks.each(self.local.layout), self._axis, features)

    def _refit(self, layout: Layout | None) -> None:
        """Follow the split, for a whole layer of this layout. Values are then to be loaded."""
        self._find_features()
        cuts, local = self._cuts(layout), self.local
        for name, parameter in local.named_parameters():
            shape, (dim, indices) = list(parameter.shape), cuts[name]
            shape[dim] = len(indices[self._ranks.rank])
            if name != "values":
                replace_data(parameter, parameter.new_zeros(shape))
        setattr(local, ("out_features", "in_features")[self._axis], len(self.features))
        if layout is not None:
            own = self._part_of(layout)
            local._shape = own.shape
            local._switch_layout(own)

    def _check_input(self, x: object, features: int) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, got {type(x).__name__}")
        if x.shape[-1:] != (features,):
            raise ValueError(f"x has shape {tuple(x.shape)}, but needs [..., {features}]")

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"rank={self._ranks.rank} of {self._ranks.size}"
        )


class ColumnParallel(SplitLinear):
    """A copy of some of `layer`'s outputs on each rank. It takes and gives what `layer` does."""

    _axis = 0

    def __init__(self, layer: nn.Module, mesh: DeviceMesh) -> None:
        super().__init__()
        width = _side(layer, 0)
        self._take(layer, Split([(layer, 0, width)], mesh_ranks(mesh)), width)
        self._is_paired = False

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.local(exchanges.shared(x, self._ranks))
        return y if self._is_paired else exchanges.gathered(y, self._features, self._ranks)


class RowParallel(SplitLinear):
    """A copy of some of `layer`'s inputs on each rank. It takes and gives what `layer` does."""

    _axis = 1
    bias: nn.Parameter | None

    def __init__(self, layer: nn.Module, mesh: DeviceMesh) -> None:
        super().__init__()
        width = _side(layer, 1)
        self._take(layer, Split([(layer, 1, width)], mesh_ranks(mesh)), width)
        self._is_paired = False

    def _take(self, layer: Any, split: Split, width: int) -> None:
        super()._take(layer, split, width)
        self.activation, bias = getattr(layer, "activation", None), layer.bias
        copy = None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)
        self.register_parameter("bias", copy)

    def forward(self, x: Tensor) -> Tensor:
        if not self._is_paired:
            self._check_input(x, self.in_features)
            x = exchanges.picked(x, self._features, self._ranks)
        y = exchanges.summed(self.local(x), self._ranks)
        y = y if self.bias is None else y + self.bias.to(y.dtype)
        return y if self.activation is None else UNFUSED[self.activation](y)


def paired(layer: nn.Module, axis: int, width: int, split: Split) -> Any:
    """A layer whose split side stays split, because the next or the last is cut alike."""
    kind = (ColumnParallel, RowParallel)[axis]
    made = kind.__new__(kind)
    nn.Module.__init__(made)
    made._take(layer, split, width)
    made._is_paired = True
    return made


def split_pair(*layers: nn.Module, mesh: DeviceMesh) -> list[nn.Module]:
    """Split a feed-forward network by its hidden units, so that it needs just one sum.

    The last of `layers` reads the units that the others write. Between them, each rank has only its
    own units, so only elementwise functions may come there.
    """
    if len(layers) < 2:
        raise ValueError(
            "give the layers that write the hidden units, then the one that reads them"
        )
    axes = [0] * (len(layers) - 1) + [1]
    sizes = [shape_of(own)[axis] for own, axis in zip(layers, axes, strict=True)]
    if len(set(sizes)) > 1:
        raise ValueError(f"the layers must agree on the number of hidden units, got {sizes}")
    width = math.lcm(*map(_side, layers, axes))
    cuts = [(own, axis, width) for own, axis in zip(layers, axes, strict=True)]
    split = Split(cuts, mesh_ranks(mesh))
    return [paired(*cut, split) for cut in cuts]


def resplit(
    layers: Mapping[str, SplitLinear],
    layouts: Mapping[str, Layout],
    owners: Mapping[str, list[int]],
) -> None:
    """Make room for whole layers of these layouts, cut as they were if that fits the mesh."""
    families: dict[Split, list[str]] = {}
    for name, layer in layers.items():
        families.setdefault(layer._split, []).append(name)
    for split, names in families.items():
        before = np.array(owners.get(names[0], ()), np.int64)
        if len(before) == split.units and before.max() + 1 == split.ranks.size:
            split.owners = before
        else:
            members = [(layouts.get(name), layers[name]) for name in names]
            split.owners = split.balanced(
                [
                    (form or (m.out_features, m.in_features), m._axis, m._width)
                    for form, m in members
                ]
            )
        for name in names:
            layers[name]._refit(layouts.get(name))
