"""Block-sparse modules for PyTorch."""

from blockwright.nn import init
from blockwright.nn.attention import Attention, KeyValueCache
from blockwright.nn.linear import Linear
from blockwright.nn.multihead import MultiheadAttention
from blockwright.nn.normalising import remove_weight_norm, weight_norm

__all__ = [
    "Attention",
    "KeyValueCache",
    "Linear",
    "MultiheadAttention",
    "init",
    "remove_weight_norm",
    "weight_norm",
]
