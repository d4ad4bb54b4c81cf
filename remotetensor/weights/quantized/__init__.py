"""Weights of 8 or 4 bits, in blocks of 32 that each have a scale."""

from remotetensor.weights.quantized import functions
from remotetensor.weights.quantized.quantized_weight import QuantizedWeight, quantize

functions.install()

__all__ = [
    "QuantizedWeight",
    "quantize",
]
