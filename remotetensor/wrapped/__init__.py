"""Weights that are held in another form, such as quantized, behind a float tensor's face."""

from remotetensor.wrapped import routing
from remotetensor.wrapped.layout import Layout
from remotetensor.wrapped.models import is_trainable, set_trainable, wrapped_weights
from remotetensor.wrapped.snapshot import Snapshot
from remotetensor.wrapped.transaction import Transaction
from remotetensor.wrapped.weight import WrappedWeight
from remotetensor.wrapped.writes import Write

routing.install()

__all__ = [
    "Layout",
    "Snapshot",
    "Transaction",
    "WrappedWeight",
    "Write",
    "is_trainable",
    "set_trainable",
    "wrapped_weights",
]
