"""Layouts, the patterns that make them, and their pictures."""

from blockwright.layout import patterns
from blockwright.layout.layout import Layout

__all__ = ["Layout", "patterns"]
