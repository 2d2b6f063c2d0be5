"""Products of int8 weights with activations that are quantised on the fly.

Start with `product.py`, which runs on the sparse family's arguments, tiles and launcher. It takes
its rows through `inputs.py`, multiplies them in `sums.py`, and passes results to the next layer
through `handover.py`. `quantising.py` rounds rows and `images.py` whole images, and `dots.py` has
each target's dot product of bytes. `rotation.py` mixes a row before it is rounded, and `nibbles.py`
makes bytes of int4 weights.
"""
