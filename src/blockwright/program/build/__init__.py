"""Building a program's graph, in terms that every front end shares. Nothing here needs PyTorch.

Start with `builder.py`: `GraphBuilder` adds operators, and `simplify.py` tidies as it goes. Each
other file is a family of decompositions, which write a larger operation in those operators. They
take the builder `g`, then `Value`s and plain Python arguments, and raise `UnsupportedError` for
what a program cannot do. Axes may be negative, but operands are never converted unasked.

Sizes are compared by their text, and front ends spell and round them in different ways. So where
the result has new sizes, as a convolution's has, the caller gives its `shape`.
"""
