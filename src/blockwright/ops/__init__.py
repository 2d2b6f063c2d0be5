"""PyTorch operators: checks, dispatch and gradients. Start with `functional.py`.

A call takes one of three routes to the same kernels, which `on_cpu.py` and `on_gpu.py` launch:

1. The *registered operator* (`library.py`) serves any call, and is what graphs record. Under
   `torch.func` and forward mode, `transforms.py` wraps it.
2. A *direct* call (`eager.py`) skips the dispatcher, where `compat.is_unobserved` allows that.
3. A *repeated* call (`repeat.py`) also skips the checks, if `signatures.py` has seen its like.

`benchmarks/eager_routes.py` measures what the last two gain. `dense.py`, `lstm.py`, `norm.py`,
`small_world.py`, `attention/`, `conv/` and `grouped/` hold the other operators, and `gradients.py`
the formulas that all routes share.
"""
