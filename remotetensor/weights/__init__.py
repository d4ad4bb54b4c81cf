"""Weights that are held in another form, such as quantized, behind a float tensor's face."""

from remotetensor.weights import routing
from remotetensor.weights.base import WrappedWeight
from remotetensor.weights.layout import Layout
from remotetensor.weights.state_entry import Snapshot
from remotetensor.weights.writes import Write

routing.install()

__all__ = [
    "Layout",
    "Snapshot",
    "WrappedWeight",
    "Write",
]
