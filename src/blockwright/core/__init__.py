"""Errors, units, timing and atomic writes."""
