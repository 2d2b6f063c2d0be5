"""One interface to both generations of the `tokenizers` library: that of its versions below 1.

`opening.py` chooses. Version 1 is several times as fast, but says only which tokens a text has. So
`compiled.py` wraps it, and `alignment.py` finds where in the text each token lies.
"""
