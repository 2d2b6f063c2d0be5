"""What sparse layers do outside themselves, so that PyTorch survives a change of layout.

Start with `tracking`, which knows every live layer, installs the global hooks when the first is
made, and catches stale optimiser state. `replicas` guards the data-parallel wrappers. Layers call
both, so these import only `nn/matrix.py`, and never a layer.
"""
