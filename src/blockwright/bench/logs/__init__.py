"""Reading other tools' logs as results.

Start with `readers.py`, which recognises a file and lists the readers, one file for each tool.
`log_text.py` cleans a log, and `rates.py` checks its rates against its sizes and times.
"""
