"""Attention under a block-sparse mask.

Vectors run along the queries, a *chunk* of them at a time, so scores are held as [key, query].
A softmax then needs no sum across lanes, and keys and values are broadcast from where they lie.

Start with `arguments.py` and `forward.py`. `backward.py` has the gradients, `decode.py` serves a
few queries, `integer.py` multiplies in bytes, and `steps.py` and `softmax.py` are the steps that
store their scores. `words.py` has what both passes need to multiply in bfloat16.
"""
