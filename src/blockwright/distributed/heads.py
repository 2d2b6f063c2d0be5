"""Attention that is split among ranks by its heads."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from blockwright.distributed import exchanges, tensor_parallel
from blockwright.layout import Mask
from blockwright.nn import Attention

_SETTINGS = (
    "embed_dim",
    "num_heads",
    "num_kv_heads",
    "head_dim",
    "mask",
    "dropout",
    "softcap",
    "slopes",
)


@functools.lru_cache(maxsize=64)
def _select_heads(mask: Mask, heads: tuple[int, ...]) -> Mask:
    return mask._select_heads(heads)


class HeadParallel(Attention):
    """A `bw.nn.Attention` whose heads are shared out among the ranks of a mesh.

    It is called as that layer is. Every rank passes the same inputs and gets the same result, for
    one sum in each direction, so seed dropout alike on all ranks.

    Ranks get equal work, counting the blocks of the four projections and of the layer's mask. Heads
    that share their keys stay together, as do heads that share a block of a projection. The
    projections become paired `ColumnParallel` and `RowParallel` layers, as in `split_pair`.

    Args:
        attention: The layer, which is the same on every rank and is not changed. Its projections
            may be sparse or dense.
        mesh: A one-dimensional `DeviceMesh` of the ranks.

    Raises:
        TypeError: `attention` is not exactly a `bw.nn.Attention`, or `mesh` is not a `DeviceMesh`.
        ValueError: `mesh` has several dimensions, the ranks' layouts differ, `out_proj` has weight
            normalisation, or there are more ranks than groups of heads to share out.
    """

    def __init__(self, attention: Attention, mesh: DeviceMesh) -> None:
        if type(attention) is not Attention:
            raise TypeError(
                f"attention must be a blockwright.nn.Attention, got {type(attention).__name__}"
            )
        nn.Module.__init__(self)
        vars(self).update({name: getattr(attention, name) for name in _SETTINGS})
        group = self.num_heads // self.num_kv_heads
        # Each projection's axis of heads, and its features there for one key head.
        q, kv = group * self.head_dim, self.head_dim
        axes = {"q_proj": (0, q), "k_proj": (0, kv), "v_proj": (0, kv), "out_proj": (1, q)}
        kv_heads = 1  # in one unit, which must end where a block does in every projection
        for name, (axis, width) in axes.items():
            side = tensor_parallel.block_side(getattr(attention, name), axis)
            kv_heads = math.lcm(kv_heads, side // math.gcd(side, width))
        cuts = [
            (getattr(attention, name), axis, kv_heads * size) for name, (axis, size) in axes.items()
        ]
        self._head_units = np.arange(self.num_heads) // (kv_heads * group)
        ranks = tensor_parallel.mesh_ranks(mesh)
        costs = np.bincount(self._head_units, self._products_per_query())
        self._split = tensor_parallel.FeatureSplit(cuts, ranks, costs)
        for name, cut in zip(axes, cuts, strict=True):
            setattr(self, name, tensor_parallel.make_paired_layer(*cut, self._split))
        self.train(attention.training)

    def _products_per_query(self) -> list[float]:
        """Each head's multiplications for one query, which compare with a count of weights."""
        if (mask := self.mask) is None:
            return [0.0] * self.num_heads
        per_block = 2 * self.head_dim * math.prod(mask.block) / max(mask.shape[2], 1)
        return [mask.layout(head=head).nnz * per_block for head in range(self.num_heads)]

    @property
    def heads(self) -> list[int]:
        """The indices of this rank's query heads."""
        owners = self._split.owners[self._head_units]
        return [int(head) for head in np.flatnonzero(owners == self._split.ranks.rank)]

    def _project(self, x: Tensor, context: Tensor | None) -> Sequence[Tensor]:
        # One sum of gradients serves all the layers that read a tensor.
        x = exchanges.share_input(x, self._split.ranks)
        source = x if context is None else exchanges.share_input(context, self._split.ranks)
        q, k, v = (self.get_submodule(f"{name}_proj.local") for name in "qkv")
        return q(x), k(source), v(source)

    def _local_mask_and_slopes(self, mask: Mask) -> tuple[Mask, list[float] | None]:
        if isinstance(mask, Mask) and mask.shape[1] > 1:
            if mask.shape[1] != self.num_heads:
                raise ValueError(
                    f"the mask has {mask.shape[1]} heads, and the layer {self.num_heads}"
                )
            mask = _select_heads(mask, tuple(self.heads))
        return mask, self.slopes and [self.slopes[head] for head in self.heads]
