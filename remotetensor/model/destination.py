"""Where a model's tensors are to be, and the moves that bring them there."""

import os
from pathlib import Path

import torch

from remotetensor import backend
from remotetensor.backend import Device, device_of, get_device, host, kind_of
from remotetensor.backend.sizes import Size, parse_size
from remotetensor.core import storage
from remotetensor.core.tensor import PLAIN_TYPES, RemoteTensor, make_remote
from remotetensor.model import checkpoint_files, encoder_masks, offloading, recurrent
from remotetensor.model.parameters import named_tensors, wrapped_weights
from remotetensor.model.sharding import afterwards
from remotetensor.model.transaction import Transaction
from remotetensor.weights.offloaded.folders import require_folder


class Destination:
    """From a user's options, which it checks. A model that stays keeps its earlier ones."""

    def __init__(
        self,
        model: torch.nn.Module,
        device: backend.DeviceName | None,
        max_memory: Size | None,
        offload_dir: str | os.PathLike[str] | None,
    ) -> None:
        self.device = home_of(model) if device is None else get_device(device)
        self._moves_all = device is not None  # Otherwise RemoteTensors stay on their devices.
        budget = None if max_memory is None else parse_size(max_memory, "max_memory")
        folder = None if offload_dir is None else Path(offload_dir).resolve()
        if folder and not checkpoint_files.holds_checkpoint(
            folder
        ):  # A checkpoint's may be read-only.
            require_folder(folder)
        if (earlier := offloading.streamer_of(model)) and earlier.device == self.device:
            budget, folder = budget or earlier.max_memory, folder or earlier.folder
        self.max_memory, self.folder = budget, folder

    def apply(self, transaction: Transaction) -> None:
        afterwards.watch()
        transaction.evict_replaced(self.device)
        offloading.arrange_weights(transaction, self.device, self.max_memory, self.folder)
        transaction.evict_replaced(self.device)
        weights = wrapped_weights(transaction.model)
        elsewhere = [weight for weight in weights if device_of(weight) != self.device]
        transaction.replace((weight, weight.copied(self.device)) for weight in elsewhere)
        self._move_floats(transaction)
        transaction.on_commit.callback(encoder_masks.keep_fast_path_results, transaction.model)
        recurrent.flatten_on_commit(transaction)
        if weights:  # The commit lets go of the floats.
            transaction.on_commit.callback(backend.native.trim_heap)
            for device in {host(), self.device}:
                transaction.on_commit.callback(device.empty_cache)

    def _move_floats(self, transaction: Transaction) -> None:
        tensors = [tensor for _, tensor in named_tensors(transaction.model)]
        remote = [tensor for tensor in tensors if type(tensor) is RemoteTensor]
        plain = list(filter(is_plain_and_movable, tensors))
        # A tensor tied to one that has already moved must stay with it.
        arrived = {x.untyped_storage() for x in remote if device_of(x) == self.device}
        tied = [tensor for tensor in plain if tensor.untyped_storage() in arrived]
        loose = [tensor for tensor in plain if tensor.untyped_storage() not in arrived]
        elsewhere = [x for x in remote if self._moves_all and device_of(x) != self.device]
        transaction.move([*loose, *elsewhere], self.device)
        for tensor in tied:
            transaction.on_commit.callback(make_remote, tensor)


def is_plain_and_movable(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in PLAIN_TYPES
        and storage.has_ordinary_memory(tensor)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def home_of(model: torch.nn.Module) -> Device:
    """The device that a model was accelerated on, or the GPU that it is on, or the CPU."""
    tensors = [tensor for _, tensor in named_tensors(model)]
    remote = [tensor for tensor in tensors if isinstance(tensor, RemoteTensor)]
    on_gpus = [tensor for tensor in tensors if kind_of(tensor.device) and not tensor.is_cpu]
    return get_device(next(map(device_of, remote + on_gpus), None))
