"""The old path of `replace_forwards`, until its callers have moved."""

from blockwright.prune.editing import replace_forwards

__all__ = ["replace_forwards"]
