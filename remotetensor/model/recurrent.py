"""cuDNN wants a recurrent layer's weights in one buffer, or else it copies them in each call."""

import contextlib

import torch
from torch import nn

from remotetensor.backend import Device, device_of
from remotetensor.core.tensor import ORDINARY_TYPES
from remotetensor.model.transaction import Transaction


def flatten_on_commit(transaction: Transaction) -> None:
    """As `Module.to` does after a move. Until the commit, a layer lists its original weights."""
    for layer in (x for x in transaction.model.modules() if isinstance(x, nn.RNNBase)):
        weights = list(layer.parameters(recurse=False))
        is_on_gpu = all(type(x) in ORDINARY_TYPES and device_of(x).is_discrete for x in weights)
        # Those that are in one buffer already stay with their views.
        if is_on_gpu and len({x.untyped_storage() for x in weights}) > 1:
            transaction.on_commit.callback(_flatten, layer, device_of(weights[0]))


def _flatten(layer: nn.RNNBase, device: Device) -> None:
    is_inference = any(x.is_inference() for x in layer.parameters(recurse=False))
    # Without room for the buffer, the layer is slower but still right.
    with contextlib.suppress(torch.OutOfMemoryError), torch.inference_mode(is_inference):
        layer.flatten_parameters()
    device.wait_for_queue()  # Any stream may read the weights from now on.
