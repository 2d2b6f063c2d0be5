"""Running a program over a user's file, whatever its task.

`inputs.py` turns the file into items for `Program.map`. For `blockwright run`, `scoring.py`
collects their results, and `results.py` writes them. `evaluation.py` measures their quality.
"""
