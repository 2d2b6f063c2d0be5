"""Judging results against an earlier run, against other machines and against absolute limits.

Start with `paths.py`, which picks among `changes.py`, `outliers.py` and `acceptance.py` for the
paths given to `blockwright compare`. `verdicts.py` prints what they find.
"""
