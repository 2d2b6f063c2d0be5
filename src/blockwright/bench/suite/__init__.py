"""Choosing benchmarks, and running each in a separate process.

Start with `catalog.py`, which has one entry for each benchmark. `plan.py` turns a request into
jobs, `runner.py` runs them in order, and `worker.py` is the process that runs one.
"""
