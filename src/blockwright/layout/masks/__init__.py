"""Named attention masks. Each is built in time proportional to its blocks, without PyTorch.

The files group them by how they are built. Start with `by_distance.py`, the simplest.
"""

from blockwright.layout.masks.by_distance import causal, sliding_window, strided
from blockwright.layout.masks.by_key import attention_sinks, documents, fixed, full, prefix_lm
from blockwright.layout.masks.encoders import bigbird, longformer
from blockwright.layout.masks.images import conv2d, deconv2d

__all__ = [
    "attention_sinks",
    "bigbird",
    "causal",
    "conv2d",
    "deconv2d",
    "documents",
    "fixed",
    "full",
    "longformer",
    "prefix_lm",
    "sliding_window",
    "strided",
]
