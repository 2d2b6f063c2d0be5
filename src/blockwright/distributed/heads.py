"""Attention that is split among ranks by its heads."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from blockwright.distributed import exchanges
from blockwright.distributed.tensor_parallel import Split, layout_if_sparse, mesh_ranks, paired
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
def _of_heads(mask: Mask, heads: tuple[int, ...]) -> Mask:
    return mask._select_heads(heads)


class HeadParallel(Attention):
    """A copy of some of a `bw.nn.Attention`'s heads on each rank. It is called as that is.

    Ranks get equal work: the blocks of the four projections, and those of the layer's own mask.
    Heads that share their keys stay together, as do those that share a block.
    """

    def __init__(self, attention: Attention, mesh: DeviceMesh) -> None:
        if type(attention) is not Attention:
            raise TypeError(
                f"attention must be a blockwright.nn.Attention, got {type(attention).__name__}"
            )
        nn.Module.__init__(self)
        vars(self).update({name: getattr(attention, name) for name in _SETTINGS})
        group = self.num_heads // self.num_kv_heads
        parts = {"q_proj": (0, group), "k_proj": (0, 1), "v_proj": (0, 1), "out_proj": (1, group)}
        together = 1
        for name, (axis, heads) in parts.items():
            side = (
                layout.block[axis] if (layout := layout_if_sparse(getattr(attention, name))) else 1
            )
            together = math.lcm(together, side // math.gcd(side, heads * self.head_dim))
        self._heads_in_a_unit = together * group
        cuts = [
            (getattr(attention, name), axis, together * heads * self.head_dim)
            for name, (axis, heads) in parts.items()
        ]
        units = np.arange(self.num_heads) // self._heads_in_a_unit
        self._split = Split(
            cuts, mesh_ranks(mesh), np.bincount(units, self._products_for_a_query())
        )
        for name, cut in zip(parts, cuts, strict=True):
            setattr(self, name, paired(*cut, self._split))
        self.train(attention.training)

    def _products_for_a_query(self) -> list[float]:
        """Of each head, which is the work of as many weights."""
        if (mask := self.mask) is None:
            return [0.0] * self.num_heads
        each = 2 * self.head_dim * math.prod(mask.block) / max(mask.shape[2], 1)
        return [mask.layout(head=head).nnz * each for head in range(self.num_heads)]

    @property
    def heads(self) -> list[int]:
        """This rank's."""
        owners = self._split.owners[np.arange(self.num_heads) // self._heads_in_a_unit]
        return [int(own) for own in np.flatnonzero(owners == self._split.ranks.rank)]

    def _projections(self, x: Tensor, context: Tensor | None) -> Sequence[Tensor]:
        # One sum of gradients serves all the layers that read a tensor.
        x = exchanges.shared(x, self._split.ranks)
        source = x if context is None else exchanges.shared(context, self._split.ranks)
        q, k, v = (self.get_submodule(f"{name}_proj.local") for name in "qkv")
        return q(x), k(source), v(source)

    def _for_own_heads(self, mask: Mask) -> tuple[Mask, list[float] | None]:
        if isinstance(mask, Mask) and mask.shape[1] > 1:
            if mask.shape[1] != self.num_heads:
                raise ValueError(
                    f"the mask has {mask.shape[1]} heads, and the layer {self.num_heads}"
                )
            mask = _of_heads(mask, tuple(self.heads))
        return mask, self.slopes and [self.slopes[head] for head in self.heads]
