"""Attention's operators. They take a mask as its table, and check that on each call."""
