"""CUDA's rules for which devices the tensors of one call may be on."""

from typing import Any

import torch

from remotetensor import _torch
from remotetensor.core import storage
from remotetensor.core.tensor import RemoteTensor
from remotetensor.dispatch.call_info import Function, name_of, tensors_in, written_by
from remotetensor.dispatch.fallback.mapped import ACROSS_DEVICES, mixed_devices_error

# These take lengths or split points from the host.
_WITH_HOST_INTEGERS = {
    *("ctc_loss", "pack_padded_sequence", "pad_packed_sequence", "tensor_split"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu"),
}

_INDEXING = {"getitem", "setitem", "index_put"}


def place_of(tensor: torch.Tensor) -> str:
    is_ours = isinstance(tensor, RemoteTensor) and tensor.is_cpu
    return tensor.remote_device if is_ours else str(tensor.device)  # type: ignore[attr-defined]


def check_placement(function: Function, args: Any, kwargs: dict[str, Any]) -> None:
    operands = tensors_in(*args, *kwargs.values())
    if len(operands) < 2:
        return
    places = [place_of(tensor) for tensor in operands]
    if len(set(places)) == 1 or not any(place.startswith("npu") for place in places):
        return
    name = name_of(function)
    # A torch.func transform's tensors do not tell their device, and sparse ones are the host's.
    if name in ACROSS_DEVICES or _torch.functorch_active():
        return
    anchored = operands[:1] if name in _INDEXING else written_by(function, args, kwargs)

    def may_stay_on_host(tensor: torch.Tensor) -> bool:
        if not storage.has_ordinary_memory(tensor):
            return True
        if any(tensor is target for target in anchored):
            return False
        is_length = name in _WITH_HOST_INTEGERS and not tensor.is_floating_point()
        return name in _INDEXING or is_length or (tensor.dim() == 0 and name != "stack")

    devices = {
        place
        for tensor, place in zip(operands, places, strict=True)
        if not (place == "cpu" and may_stay_on_host(tensor))
    }
    if len(devices) > 1:
        raise mixed_devices_error(function, devices)
