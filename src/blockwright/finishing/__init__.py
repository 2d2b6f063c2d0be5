"""What every front end does once it has a float32 program. None of it needs PyTorch.

Start with `writing.py`. It finds out whether items may share a batch (`batching.py`, over
`trials.py`), narrows the weights (`precision.py`), and measures what that costs (`agreement.py`).
For int8, `calibration.py` samples what the layers are given, and `smoothing.py` chooses by that.
"""
