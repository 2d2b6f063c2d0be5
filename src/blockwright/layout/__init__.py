"""Layouts and attention masks, the patterns that make them, and their pictures.

Start with `layout.py`, and then `mask.py`, whose storage `mask_table.py` describes. `patterns/` and
`masks/` hold the named ones, and `window.py` a convolution's geometry. PyTorch is reached only
through `arrays.torch_ops`, when a call is given a tensor or asked for one.
"""

from blockwright.layout import masks, patterns
from blockwright.layout.layout import Layout
from blockwright.layout.mask import Mask

__all__ = ["Layout", "Mask", "masks", "patterns"]
