"""A whole program as an object file and a C header, which need no Python.

`shapes.py` reads the declared shapes, and `plans.py` makes the runtime's own plans for them.
`linking.py` turns those into tables that any address will do for. `writing.py` puts the tables and
the kernels in the object, and fills in `library.h.in`, which is the whole of the C runtime.
"""
