"""From a graph whose sizes are known to the kernel calls that run it.

Start with `lowering.py`, through which each operator adds `steps.py` calls on `regions.py` views
of buffers. `streams.py` then finds the steps that can run side by side, and `arena.py` places the
buffers in memory. `runtime/plan.py` links the result into one table.
"""
