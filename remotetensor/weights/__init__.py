"""Weights that are held in another form, such as quantized, behind a float tensor's face."""

from remotetensor.weights.base import WrappedWeight as WrappedWeight
