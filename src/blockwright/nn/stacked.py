"""One linear layer of all the experts of a mixture, as a stack of block-sparse matrices."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from blockwright.core.arguments import as_int
from blockwright.core.integers import round_up
from blockwright.layout import Layout
from blockwright.nn.layer import Device, SparseLayer, require_layout
from blockwright.ops.grouped.operators import GroupedWeight
from blockwright.ops.grouped.routing import ExpertLayer


def stacked_shape(experts: int, outs: int, ins: int, block_rows: int) -> tuple[int, int]:
    return experts * round_up(outs, block_rows), ins


class StackedLinear(SparseLayer):
    """One linear layer of each of a mixture's experts. The `Experts` that holds it runs it.

    The experts' matrices are stacked into one layout, so `bw.set_layout`, the optimisers and
    `bw.save` treat it as any sparse layer. Each expert begins on a new block row. If its outputs do
    not fill their last block row, the rest of that is never used.

    Args:
        experts: The number of matrices.
        in_features, out_features: The sizes of each one's input and output.
        layout: Which blocks are present, in the stack of `(experts x out_features, in_features)`.
            There, `out_features` is rounded up to a multiple of the block's height.
        bias: Whether to learn a bias for each expert.
        device, dtype: Those of the parameters.

    Attributes:
        experts, in_features, out_features: As given.

    Raises:
        TypeError: `layout` is not a `bw.Layout`, or `dtype` is not supported.
        ValueError: `layout` has another shape.
    """

    def __init__(
        self,
        experts: int,
        in_features: int,
        out_features: int,
        layout: Layout,
        bias: bool = False,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        height = layout.block[0] if isinstance(layout, Layout) else 1
        shape = stacked_shape(as_int(experts, "experts", 1), out_features, in_features, height)
        require_layout(layout, shape)
        super().__init__(layout, 1, bias, device, dtype)
        self.experts, self.in_features, self.out_features = experts, in_features, out_features

    @classmethod
    def from_weight(cls, weight: Tensor, bias: Tensor | None, layout: Layout) -> Self:
        """Make a layer from copies of a bias and of some blocks of dense weights.

        Args:
            weight: An `[experts, out, in]` tensor.
            bias: An `[experts, out]` tensor, or None.
            layout: The blocks to keep, as for the constructor.

        Returns:
            A layer with the device and dtype of `weight`.

        Raises:
            ValueError: The shapes of `weight`, `bias` and `layout` do not agree.
        """
        if weight.dim() != 3 or (bias is not None and bias.shape != weight.shape[:2]):
            raise ValueError("weight must have shape [experts, out, in], and bias [experts, out]")
        experts, outs, ins = weight.shape
        layer = cls(experts, ins, outs, layout, device="meta", dtype=weight.dtype)
        spare = layout.shape[0] // experts - outs
        stacked = F.pad(weight.detach(), (0, 0, 0, spare)) if spare else weight.detach()
        biases = None if bias is None else F.pad(bias.detach(), (0, spare)).flatten()
        layer._materialize(layout.pack(stacked.flatten(0, 1)), weight, biases)
        return layer

    def to_weight(self) -> tuple[Tensor, Tensor | None]:
        """Build the dense tensors that `from_weight` takes. Gradients flow back to the layer.

        Returns:
            The weights, with zeros for the absent blocks, and the bias or None.
        """

        def unstack(stack: Tensor) -> Tensor:
            return torch.unflatten(stack, 0, (self.experts, -1))[:, : self.out_features]

        return unstack(self._dense_weight()), None if self.bias is None else unstack(self.bias)

    def _as_operand(self) -> ExpertLayer:
        layout = None if is_dynamo_compiling() else self._read_indices()
        row_starts, block_cols = (
            layout._index_tensors if layout is not None else self._structure()[:2]
        )
        shape = self.experts, self._shape[0] // self.experts, self.in_features
        weight = GroupedWeight(self._effective_values(), row_starts, block_cols, shape)
        bias = None if self.bias is None else self.bias.view(self.experts, -1)
        return ExpertLayer(weight, bias, self.out_features)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"experts={self.experts}, {sizes}, {super().extra_repr()}"
