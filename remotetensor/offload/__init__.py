"""Streams the weights that do not fit a device. See docs/offload.md."""

from remotetensor.offload import calls
from remotetensor.offload.checkpoints import attach_checkpoint, holds_checkpoint
from remotetensor.offload.files import require_folder
from remotetensor.offload.models import arrange_weights, streamer_of
from remotetensor.offload.plan import BudgetError
from remotetensor.offload.weight import OffloadedWeight

calls.install()

__all__ = [
    "BudgetError",
    "OffloadedWeight",
    "arrange_weights",
    "attach_checkpoint",
    "holds_checkpoint",
    "require_folder",
    "streamer_of",
]
