"""Measuring the kernels, models and machine, and comparing and reporting what was measured.

Start with `results.py`, the record that every benchmark gives, and `sampling.py`, which times
contenders in turns. The files beside them are shared by all the families:

- `kernels/`, `models/` and `machine/` hold the benchmarks.
- `suite/` chooses among them, and runs each in a separate process.
- `selftest/` checks the kernels on a device, and times each beside its peer.
- `logs/` reads other tools' logs as results.
- `comparing/` judges results, and `report/` shows them.
"""
