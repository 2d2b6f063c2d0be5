"""Fused attention over a block-sparse mask."""
