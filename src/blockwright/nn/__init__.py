"""Block-sparse modules for PyTorch.

Start with `linear`. It and `conv` build on `layer` (parameters and loading), which builds on
`matrix` (the blocks, and the buffers that place them); `relayout` changes a layer's pattern.
The recurrent modules share `recurrent` and `reuse`. `attention` runs under a sparse mask, whereas
`multihead` is PyTorch's dense attention with projections that may be sparse. `experts` has the
mixtures of experts, whose layers are `stacked`.

`io/` saves and loads models, `hf/` works with transformers, and `hooks/` keeps optimisers and
data-parallel wrappers in step with layouts.
"""

from blockwright.nn import functional, init
from blockwright.nn.attention import Attention, KeyValueCache
from blockwright.nn.conv import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from blockwright.nn.edge_bias import EdgeBias
from blockwright.nn.experts import Experts, MixtureOfExperts
from blockwright.nn.linear import Linear
from blockwright.nn.lstm import LSTM
from blockwright.nn.multihead import MultiheadAttention
from blockwright.nn.normalising import remove_weight_norm, weight_norm
from blockwright.nn.projection import SparseProjection
from blockwright.nn.reuse import Reused
from blockwright.nn.small_world import SmallWorldLSTM
from blockwright.nn.stacked import StackedLinear

__all__ = [
    "LSTM",
    "Attention",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "EdgeBias",
    "Experts",
    "KeyValueCache",
    "Linear",
    "MixtureOfExperts",
    "MultiheadAttention",
    "Reused",
    "SmallWorldLSTM",
    "SparseProjection",
    "StackedLinear",
    "functional",
    "init",
    "remove_weight_norm",
    "weight_norm",
]
