"""Showing results: as text, Markdown or CSV (`result_tables.py`), or as one HTML page (`page.py`).

Start with `tables.py`, which holds the tables that the other files fill.
"""
