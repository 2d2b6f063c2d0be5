"""Products of int8 weights with activations that are quantised on the fly, row by row.

Start with `product.py`, which runs on the sparse family's arguments, tiles and launcher.
`quantising.py` rounds the activations, and `dots.py` has each target's dot product of bytes.
"""
