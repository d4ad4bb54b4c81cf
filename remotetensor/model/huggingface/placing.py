"""Takes a model that transformers has filled with deferred tensors to its device."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from remotetensor._torch.distributed import is_dtensor, local_of
from remotetensor.backend import DeviceName, get_device, kind_of
from remotetensor.backend.sizes import parse_size
from remotetensor.model import parameters
from remotetensor.model.accelerate import accelerate
from remotetensor.model.huggingface.realizing import realize
from remotetensor.model.sharding import shards
from remotetensor.model.staging import room_for

_CHOSEN_FOR_US = ("auto", "balanced", "balanced_low_0", "sequential")


def device_in(device_map: Any) -> DeviceName | None:
    """transformers' option. We run on one device, and stream the weights that do not fit it."""
    if isinstance(device_map, Mapping):
        if len(devices := set(device_map.values())) != 1 or "disk" in devices:
            raise ValueError(
                "remotetensor runs a model on one device: in place of this `device_map`, give "
                "`device` and `max_memory` to rt.from_pretrained"
            )
        device_map = devices.pop()
    if device_map in _CHOSEN_FOR_US:
        found = torch.accelerator.current_accelerator(check_available=True)
        return found if found and kind_of(found) else None
    return torch.device(device_map) if isinstance(device_map, int) else device_map


def place(model: nn.Module, options: dict[str, Any]) -> None:
    """`options` are `accelerate`'s."""
    budget, folder = options.get("max_memory"), _resolved(options.get("offload_dir"))
    budget = None if budget is None else parse_size(budget, "max_memory")
    room = room_for(get_device(options.get("device")), budget)
    quantizes = options.get("weights") is not None
    with shards.unwrapped(model):
        realize(model, room, not quantizes, folder)
    # Beside frozen weights, trainable ones would be taken for adapters and left float.
    held = (local_of(x) if is_dtensor(x) else x for x in model.parameters())
    is_quantized = any(getattr(x, "format", None) for x in held)
    floats = [x for x in model.parameters() if x.requires_grad and quantizes and is_quantized]
    for parameter in floats:
        parameter.requires_grad_(False)
    accelerate(model, **options)
    with shards.unwrapped(model):
        for parameter in floats:
            parameters.set_trainable(
                local_of(parameter) if is_dtensor(parameter) else parameter, True
            )


def streamed(model: nn.Module, folder: str | os.PathLike[str] | None) -> nn.Module:
    """With none of its matrices in memory."""
    realize(model, 0, False, _resolved(folder))
    return model


def _resolved(folder: str | os.PathLike[str] | None) -> Path | None:
    return None if folder is None else Path(folder).resolve()
