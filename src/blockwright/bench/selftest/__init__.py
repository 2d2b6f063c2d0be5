"""`blockwright selftest`: is this device right, and how fast is it? Start with `cases.py`.

`checks.py` compares kernels with float64, and `behaviour.py` tries what surrounds them: streams,
graphs, autocast and programs. `timings.py` picks the benchmarks. `job.py` runs cases in a worker
process, and `runner.py` shares them out among workers and keeps to the time.
"""
