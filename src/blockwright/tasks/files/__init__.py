"""Running a program over a user's file, whatever its task.

`inputs.py` turns the file into items for `Program.map`. `scoring.py` writes their results, for
`blockwright run`, and `evaluation.py` measures their quality.
"""
