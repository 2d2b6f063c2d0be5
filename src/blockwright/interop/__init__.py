"""Where Blockwright meets PyTorch, below the operators.

- `compat.py`: the only file that touches private names of PyTorch or transformers. Start here.
- `indices.py`: the indices of layouts and masks as tensors, and the way back.
- `arrays.py`, `flex.py`: all that `layout/` needs of PyTorch, behind its one lazy import.
- `ranks.py`, `shards.py`: agreeing across the ranks of a process group, and FSDP2's shards.
"""
