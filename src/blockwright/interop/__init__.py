"""Layouts as tensors."""
