"""Small helpers that every other package may import.

`errors.py` has the exceptions, `arguments.py` checks on numbers, `units.py` their text form,
`timing.py` fair timing, `files.py` atomic writes, `interrupts.py` safe stopping, `caching.py` a
cached property, and `extras.py` optional imports. Each can be read alone.
"""
