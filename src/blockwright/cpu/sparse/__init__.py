"""The products of a block-sparse weight: forward, the input gradient and the weight gradient.

Start with `arguments.py` and `forward.py`. `matvec.py` and `narrow_forward.py` are the forward
product for one row and for thin blocks; `input_grad.py` and `sampled.py` are the gradients.
`launch.py` picks among them by `tiles.py`, and `schedule.py` cuts the layout into tasks.
`groups.py` does that for a stack of weights, such as a layer's experts.
"""
