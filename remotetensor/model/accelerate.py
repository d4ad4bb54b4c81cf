"""Puts a model on one of our devices, and takes it back."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import torch

from remotetensor import backend
from remotetensor._torch import disable_torch_function, inference_mode
from remotetensor.backend import (
    host,
    interrupts,
    kind_of,
)
from remotetensor.backend.sizes import Size
from remotetensor.core.moving import move_in_place
from remotetensor.core.tensor import RemoteTensor
from remotetensor.model import checkpoints, encoder_masks, offloading
from remotetensor.model.placement import Placement, is_plain_and_movable
from remotetensor.model.quantizing import Widths, check_widths, quantize_model
from remotetensor.model.state_dict import is_trainable, wrapped_weights
from remotetensor.model.tensors import (
    attribute_tensors,
    named_tensors,
    require_filled,
    require_module,
)
from remotetensor.model.transaction import Transaction
from remotetensor.weights import WrappedWeight

_Model = TypeVar("_Model", bound=torch.nn.Module)


def accelerate(
    model: _Model,
    device: backend.DeviceName | None = None,
    *,
    weights: Widths | None = None,
    max_memory: Size | None = None,
    offload_dir: str | os.PathLike[str] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> _Model:
    """Makes a model's parameters and buffers RemoteTensors, in place, and returns the model.

    It takes plain inputs as before, and gives RemoteTensors. Calling this again picks up tensors
    added since, or moves the model if it names another device. Sparse, lazy and other subclasses'
    tensors stay as they are.

    `weights` quantizes linear layers and embeddings: "int8", "int4", or a mapping from patterns of
    module names to one of those or to None, such as `{"*": "int4", "lm_head": None}`.

    Weights past `max_memory`, or past three quarters of the device's free memory, are streamed:
    from host memory, or from a file in `offload_dir`. A model on the meta device takes its weights
    from `checkpoint`, a safetensors file or a folder of them, and streams them from there.

    If it raises, the model is as it was.
    """
    require_module(model)
    placement = Placement.of(model, device, max_memory, offload_dir)
    if weights is not None:
        check_widths(model, weights)
    with interrupts.held(), disable_torch_function(), Transaction(model) as transaction:
        _fill_from_checkpoint(transaction, checkpoint, placement.folder)
        _require_values(model)
        if weights is not None:
            quantize_model(transaction, weights)  # On the host: only then is it known what fits.
        placement.apply(transaction)
    placement.finish(model)
    return model


def restore(model: _Model) -> _Model:
    """Undoes `accelerate`, in place, and returns the model."""
    require_module(model)
    with interrupts.held(), disable_torch_function():
        streamer = offloading.streamer_of(model)
        with Transaction(model) as transaction, inference_mode(False):
            weights = interrupts.between(wrapped_weights(model))
            transaction.replace([(w, _as_floats(w)) for w in weights])
        _move_back(tensor for _, tensor in named_tensors(model))
        # Results that modules kept from earlier calls would make later results RemoteTensors.
        _move_back(tensor for _, _, tensor in attribute_tensors(model))
        encoder_masks.leave_to_torch(model)
        if streamer and streamer.device.torch_device != host().torch_device:
            model.cpu()  # The streamed weights are there, and might not fit the GPU.
    return model


def _as_floats(weight: WrappedWeight) -> torch.Tensor:
    return weight.copy_of_values().requires_grad_(is_trainable(weight))


def _fill_from_checkpoint(
    transaction: Transaction, checkpoint: str | os.PathLike[str] | None, folder: Path | None
) -> None:
    model = transaction.model
    if not any(tensor.is_meta for _, tensor in named_tensors(model)):
        if checkpoint is not None and not offloading.streamer_of(model):
            raise ValueError("`checkpoint` is for a model on the meta device: this one has weights")
        return
    if checkpoint is None and folder and checkpoints.holds_checkpoint(folder):
        checkpoint = folder
    if checkpoint is not None:
        require_filled(model)
        with inference_mode(False):
            transaction.replace(checkpoints.attach_checkpoint(model, Path(checkpoint).resolve()))


def _require_values(model: torch.nn.Module) -> None:
    for label, tensor in named_tensors(model):
        if is_plain_and_movable(tensor) and not kind_of(tensor.device):
            raise ValueError(
                f"{label} is on the {tensor.device} device: load the model's weights into "
                "host memory before accelerating it, or name a `checkpoint`"
            )


def _move_back(values: Iterable[torch.Tensor]) -> None:
    remote = [value for value in values if type(value) is RemoteTensor]
    devices = {tensor.remote_device for tensor in remote}
    move_in_place(remote, None)
    for device in devices:
        backend.empty_cache(device)
