"""Puts a model on one of our devices, and takes it back."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import torch

from remotetensor import backend, interrupts, offload, storage
from remotetensor.model_tensors import named_tensors, require_module
from remotetensor.quantization import Widths, quantize_model
from remotetensor.rehousing import rehouse
from remotetensor.sizes import Size, parse_size
from remotetensor.tensor import PLAIN_TYPES, RemoteTensor, make_remote
from remotetensor.torch_internals import dispatch_off, inference_mode
from remotetensor.wrapped import replace_weights, unwrap_weights, wrapped_weights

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
    """
    require_module(model)
    name = home_of(model) if device is None else backend.resolve_device(device)
    budget = None if max_memory is None else parse_size(max_memory, "max_memory")
    folder = None if offload_dir is None else Path(offload_dir).resolve()
    with interrupts.held(), dispatch_off():
        if (earlier := offload.streamer_of(model)) and earlier.device == name:
            budget, folder = budget or earlier.max_memory, folder or earlier.folder
        _fill_from_checkpoint(model, checkpoint, folder)
        for label, tensor in named_tensors(model):
            if _is_plain_and_movable(tensor) and not (tensor.is_cpu or tensor.is_cuda):
                raise ValueError(
                    f"{label} is on the {tensor.device} device: load the model's weights into "
                    "host memory before accelerating it, or name a `checkpoint`"
                )
        if weights is not None:
            quantize_model(model, weights)  # On the host: only then is it known how much fits.
        offload.arrange_weights(model, name, budget, folder)
        elsewhere = [w for w in wrapped_weights(model) if w.remote_device != name]
        replace_weights(model, [(weight, weight.copied(name)) for weight in elsewhere])
        _move_floats(model, name, remote_ones_too=device is not None)
    return model


def restore(model: _Model) -> _Model:
    """Undoes `accelerate`, in place, and returns the model."""
    require_module(model)
    with interrupts.held(), dispatch_off():
        tensors, streamer = named_tensors(model), offload.streamer_of(model)
        unwrap_weights(model)
        _move_back(tensor for _, tensor in tensors)
        # Results that modules kept from earlier calls would make later results RemoteTensors.
        values = (value for module in model.modules() for value in vars(module).values())
        _move_back({id(value): value for value in values}.values())
        if streamer and streamer.device.startswith("cuda"):
            model.cpu()  # The streamed weights are there, and might not fit the GPU.
    return model


def home_of(model: torch.nn.Module) -> str:
    """The device that a model was accelerated on, or the GPU that it is on, or the CPU."""
    tensors = [tensor for _, tensor in named_tensors(model)]
    remote = (tensor.remote_device for tensor in tensors if isinstance(tensor, RemoteTensor))
    gpus = (backend.resolve_device(tensor.device) for tensor in tensors if tensor.is_cuda)
    return next(itertools.chain(remote, gpus), "cpu")


def _fill_from_checkpoint(
    model: torch.nn.Module, checkpoint: str | os.PathLike[str] | None, folder: Path | None
) -> None:
    if not any(tensor.is_meta for _, tensor in named_tensors(model)):
        if checkpoint is not None and not offload.streamer_of(model):
            raise ValueError("`checkpoint` is for a model on the meta device: this one has weights")
        return
    if checkpoint is None and folder and offload.holds_checkpoint(folder):
        checkpoint = folder
    if checkpoint is not None:
        with inference_mode(False):
            replace_weights(model, offload.attach_checkpoint(model, Path(checkpoint).resolve()))


def _move_floats(model: torch.nn.Module, device: str, remote_ones_too: bool) -> None:
    tensors = [tensor for _, tensor in named_tensors(model)]
    remote = [tensor for tensor in tensors if type(tensor) is RemoteTensor]
    plain = list(filter(_is_plain_and_movable, tensors))
    # A tensor tied to one that has already moved must stay with it.
    arrived = {t.untyped_storage() for t in remote if t.remote_device == device}
    tied = [tensor for tensor in plain if tensor.untyped_storage() in arrived]
    loose = [tensor for tensor in plain if tensor.untyped_storage() not in arrived]
    elsewhere = [t for t in remote if remote_ones_too and t.remote_device != device]
    try:
        rehouse([*loose, *elsewhere], device)
    except BaseException:
        _move_back(loose)
        raise
    for tensor in tied:
        make_remote(tensor)


def _is_plain_and_movable(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in PLAIN_TYPES
        and storage.has_ordinary_memory(tensor)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def _move_back(values: Iterable[object]) -> None:
    remote = [value for value in values if type(value) is RemoteTensor]
    devices = {tensor.remote_device for tensor in remote}
    rehouse(remote, None)
    for device in devices:
        backend.empty_cache(device)
