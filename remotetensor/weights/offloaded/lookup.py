"""Embedding look-ups, which read only the rows of an offloaded table that are asked for."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor import _torch, profiler
from remotetensor.backend import device_for, host
from remotetensor.core.tensor import RemoteTensor, wrap
from remotetensor.dispatch.call_info import CallInfo
from remotetensor.dispatch.placement import require_one_device
from remotetensor.weights.offloaded.gradients import LookUp
from remotetensor.weights.offloaded.offloaded_weight import OffloadedWeight
from remotetensor.weights.quantized import QuantizedWeight
from remotetensor.weights.quantized.packing import PANEL_ROWS


def look_up(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if max_norm is not None or _torch.is_watched() or not _suits(input, weight, padding_idx):
        return NotImplemented
    call: CallInfo[Tensor] = CallInfo(F.embedding, (input, weight), None)
    require_one_device(call, call.devices)
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return _rows(input, weight)
    unlearnt = -1 if padding_idx is None else padding_idx % len(weight)
    rows = functools.partial(_rows, input, weight)
    return LookUp.apply(rows, weight, input, unlearnt, scale_grad_by_freq, sparse)


def _rows(input: Tensor, weight: OffloadedWeight) -> Tensor:
    step = PANEL_ROWS if weight.packing else 1
    index = input.cpu()
    wanted, places = (index // step).unique(return_inverse=True)
    table = _gathered(weight, wanted.tolist(), step)
    if weight.streamer.device.is_host and not weight.packing:
        wrap(table)
    elif not weight.packing:
        profiler.record_fallback("embedding", weight.fallback_reason())
    with _torch.enable_torch_function():
        rows = F.embedding(places * step + index % step, table)
    device = device_for([input, weight])
    return rows if device.is_host else RemoteTensor.from_torch(rows, device)


def _suits(index: Any, weight: Any, padding_idx: int | None) -> bool:
    """Whatever does not is left to torch, with its errors."""
    return (
        type(weight) is OffloadedWeight
        and weight.dim() == 2
        and weight.is_contiguous()
        and not (weight.packing and weight.packing.transposed)
        and isinstance(index, Tensor)
        and index.dtype in (torch.int32, torch.int64)
        and index.numel() > 0
        and 0 <= int(index.min()) <= int(index.max()) < len(weight)
        and -len(weight) <= (padding_idx or 0) < len(weight)
    )


def _gathered(weight: OffloadedWeight, wanted: list[int], step: int) -> Tensor:
    """A table of the wanted runs of `step` rows, on the host."""
    size = weight.stored.size // -(-len(weight) // step)
    data = torch.empty(len(wanted), size, dtype=torch.uint8, device="cpu")
    for run, target in zip(wanted, data, strict=True):
        weight.stored.source.part(run * size, size).read_into(target)
    if not weight.packing:
        return data.view(weight.dtype)
    packed = wrap(data.view(-1, *weight.packing.shape[1:]))
    shape = (len(wanted) * step, weight.size(1))
    return QuantizedWeight.of_packed(packed, shape, weight.dtype, False, host())
