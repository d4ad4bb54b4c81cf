"""Streams the weights that do not fit a device. See docs/offload.md."""

from remotetensor.weights.offloaded import streamed_calls
from remotetensor.weights.offloaded.files import require_folder
from remotetensor.weights.offloaded.offloaded_weight import OffloadedWeight

streamed_calls.install()

__all__ = [
    "OffloadedWeight",
    "require_folder",
]
