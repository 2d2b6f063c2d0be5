"""Simulating narrow floating-point formats in ordinary tensors. Nothing here makes a model faster.

Start with `formats.py`, which describes a format. `rounding.py` rounds to one, and `quantizer.py`
does so as a layer whose range can follow the data.
"""

from blockwright.quant.formats import Format
from blockwright.quant.quantizer import Quantizer, Statistics
from blockwright.quant.rounding import quantize

__all__ = ["Format", "Quantizer", "Statistics", "quantize"]
