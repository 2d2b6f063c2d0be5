"""Layouts and attention masks, the patterns that make them, and their pictures."""

from blockwright.layout import masks, patterns
from blockwright.layout.layout import Layout
from blockwright.layout.mask import Mask

__all__ = ["Layout", "Mask", "masks", "patterns"]
