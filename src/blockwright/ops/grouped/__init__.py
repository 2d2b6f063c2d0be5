"""Grouped products: the rows come sorted into groups, and each group has a weight of its own.

Start with `operators.py`. `routing.py` sorts tokens by their experts, and mixes the results.
"""
