"""Simulating narrow floating-point formats in ordinary tensors."""

from blockwright.quant.formats import Format
from blockwright.quant.quantizer import Quantizer, Statistics
from blockwright.quant.rounding import quantize

__all__ = ["Format", "Quantizer", "Statistics", "quantize"]
