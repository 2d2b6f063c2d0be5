"""Optimisers that know about blocks. PyTorch's train sparse layers too.

Start with `adamw.py`. `adafactor.py` and `average.py` have the other two, `base.py` what the three
share, and `clipping.py` gradient clipping for any optimiser.
"""

from blockwright.optim.adafactor import Adafactor
from blockwright.optim.adamw import AdamW
from blockwright.optim.average import MovingAverage
from blockwright.optim.clipping import clipped_step

__all__ = ["Adafactor", "AdamW", "MovingAverage", "clipped_step"]
