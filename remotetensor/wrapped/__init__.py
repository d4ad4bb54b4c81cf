"""Weights that are held in another form, such as quantized, behind a float tensor's face."""

from remotetensor.wrapped import routing
from remotetensor.wrapped.models import (
    is_trainable,
    replace_weights,
    set_trainable,
    unwrap_weights,
    wrapped_weights,
)
from remotetensor.wrapped.weight import Layout, WrappedWeight

routing.install()

__all__ = [
    "Layout",
    "WrappedWeight",
    "is_trainable",
    "replace_weights",
    "set_trainable",
    "unwrap_weights",
    "wrapped_weights",
]
