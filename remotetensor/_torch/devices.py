"""What it takes to pass for one of torch's own devices."""

import types
from collections.abc import Callable
from typing import Any

import torch

from remotetensor._torch.lookup import DEVICE_MODE, needed_for, private

register_device_module = private("torch._register_device_module", DEVICE_MODE)


@needed_for(DEVICE_MODE)
def parses_a_device(function: Callable[..., Any]) -> bool:
    """Whether it takes a device, and makes no tensor."""
    return function in (torch.device, torch._C._nn._parse_to)


@needed_for(DEVICE_MODE)
def is_checkpointing(frame: types.FrameType) -> bool:
    """Whether it is the frame in which checkpointing checks a recomputed tensor."""
    return frame.f_code is torch.utils.checkpoint._default_meta_extractor.__code__


@needed_for(DEVICE_MODE)
def default_device_for(function: Callable[..., Any]) -> torch.device | None:
    """The device that `torch.set_default_device` or `with torch.device(...)` gives a factory."""
    from torch.utils import _device

    device: torch.device | None = _device.CURRENT_DEVICE
    return device if device and function in _device._device_constructors() else None
