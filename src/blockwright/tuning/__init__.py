"""Searching among a kernel's variants, and remembering the choice.

`choice.py` lists the ways in which a variant may depart from its family's tile rule. `search.py`
times them, and `store.py` keeps the winners on disk. `cpu/tuned.py` and `gpu/tuned.py` apply them.
`kinds.py` lists what the search for a whole machine may try, and `background.py` starts it.
"""
