"""Kernels that measure the machine.

Start with `peaks.py`, for arithmetic and reading. `memory.py` has STREAM and memory latency.
`ports.py` finds which tile rules suit the core.
"""
