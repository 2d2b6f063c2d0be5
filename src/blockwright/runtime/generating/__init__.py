"""Generating tokens with the entries that `program/stepping.py` derives.

Start with `scheduler.py`, which runs every request's sequences in one batch. It keeps their pages
in `pages.py`, and calls the program through `stepper.py`. A request is a `Decoding` (`decoding.py`)
or a `BeamSearch` (`beams.py`), and chooses its tokens by `choosing.py`. `page_masks.py` reads a
`bw.Mask` in pages. Texts, chats and speech are the business of `tasks/`.
"""
