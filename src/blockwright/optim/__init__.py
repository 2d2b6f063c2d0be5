"""Optimisers that know about blocks."""

from blockwright.optim.adafactor import Adafactor
from blockwright.optim.adamw import AdamW
from blockwright.optim.average import MovingAverage
from blockwright.optim.clipping import clipped_step

__all__ = ["Adafactor", "AdamW", "MovingAverage", "clipped_step"]
