"""A model as a graph of operators, and the `.bwx` file that holds it. None of it needs PyTorch.

Start with `graph.py`, and `sizes.py` for its symbolic shapes. `operators/` has one class for each
operator. `build/` makes graphs, `passes/` optimises them, and `lower/` turns one into kernel calls.
`interpreter.py` runs a graph in NumPy. `definition.py`, with `notes.py`, is all that a file holds:
`printing.py` and `parsing.py` convert it to text and back, and `file.py` writes and reads that.
`unpadding.py` makes the graph that computes only a batch's real tokens, with `uniform.py`.
"""
