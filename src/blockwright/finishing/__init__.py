"""What every front end does once it has a float32 program. None of it needs PyTorch.

Start with `writing.py`. It finds out by `trials.py` whether items may share a batch (`batching.py`),
narrows the weights (`precision.py`), measures what that costs (`agreement.py`), and writes the file.
For int8, `calibration.py` samples what the layers are given, and `smoothing.py` chooses by that.
"""
