"""Kernel generators and their launchers.

The words they share, for a weight of [outs, ins] and activations of [rows, ins] or [rows, outs]:

strip    one block row of the weight. Its blocks lie together in `values`.
span     a run of block columns, narrow enough that its share of a panel stays in the L2 cache.
segment  the blocks of one strip that fall in one span.
panel    a run of rows of the activations.
tile     as much of a result as the registers hold.
"""
