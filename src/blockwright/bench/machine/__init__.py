"""What the machine is, and benchmarks of the machine itself.

`survey.py` builds the record of a machine from `environment.py`, `topology.py` and `sensors.py`.
The other files are benchmarks of the suite; start with `cpu.py`.
"""
