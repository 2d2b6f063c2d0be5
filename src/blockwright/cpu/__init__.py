"""CPU kernel generators and their launchers, one sub-package for each family of kernels.

In a family, `arguments.py` lays out the kernels' arguments, each generator is a frozen dataclass
with an `emit`, `tiles.py` has the rule that picks a variant, and `launch.py` makes it ready to
run. `common/` holds what families share. Start with `sparse/forward.py` and `sparse/launch.py`.
`tuned.py` puts the tuning store between callers and launchers, and `machine_search.py` fills it.
`catalog.py` names any kernel, for `schedule_file.py` to edit or for `c_interface.py` to write out.

Shared words, for a weight of [outs, ins] and activations of [rows, ins] or [rows, outs]:

strip    one block row of the weight. Its blocks lie together in `values`.
span     a range of block columns, narrow enough that its share of a panel stays in the L2 cache.
segment  the blocks of one strip that fall in one span.
panel    a range of rows of the activations.
tile     as much of a result as the registers hold.
"""
