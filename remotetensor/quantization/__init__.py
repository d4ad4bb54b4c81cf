"""Weights of 8 or 4 bits, in blocks of 32 that each have a scale."""

from remotetensor.quantization import calls
from remotetensor.quantization.models import Widths, check_widths, quantize_model
from remotetensor.quantization.weight import QuantizedWeight, quantize

calls.install()

__all__ = ["QuantizedWeight", "Widths", "check_widths", "quantize", "quantize_model"]
