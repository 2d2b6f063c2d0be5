"""Attention's operators. They take a mask as its table, and check that on each call.

Start with `fused.py`, which is `bw.attention` and runs through `on_cpu.py` or `on_gpu.py`.
`steps.py` has the scores, the softmax and the weighted sum as separate operators, which run through
`steps_on_cpu.py` or `steps_on_gpu.py`.
"""
