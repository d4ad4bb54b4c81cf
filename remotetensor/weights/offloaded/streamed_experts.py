"""Calls on an offloaded stack of experts, which read only the experts that are in use."""

from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.modes import enable_torch_function, inference_mode, is_watched
from remotetensor._torch.tensors import grouped_mm_function
from remotetensor.core import factories
from remotetensor.weights.layout import Layout
from remotetensor.weights.offloaded.streamed_embedding import read_runs
from remotetensor.weights.offloaded.streamed_matmul import MATMULS

aten = torch.ops.aten


def _is_stack(weight: Any) -> bool:
    is_streamed = getattr(weight, "IS_STREAMED", False) and weight.whole().dim() == 3
    return is_streamed and weight.dim() == 3 and not is_watched()


def _grouped_mm(cls: Any, *args: Any, offs: Any = None, **more: Any) -> Any:
    """One expert after another. Whatever is unusual gets the whole stack, and torch's errors."""
    input, stack, *_ = *args, *more.values()
    is_usual = (
        len(args) == 2
        and _is_stack(stack)
        and stack.whole().stored_as.rows_together == 1
        and not (stack.requires_grad and torch.is_grad_enabled())
        and isinstance(input, Tensor)
        and (input.shape[1:], input.dtype) == (stack.shape[1:2], stack.dtype)
        and isinstance(offs, Tensor)
        and (offs.shape, offs.dtype) == (stack.shape[:1], torch.int32)
        and all(x is None for x in more.values())
    )
    if not is_usual or not (ends := offs.tolist())[-1] or not len(input):
        return MATMULS[grouped_mm_function](
            cls, *args, **({"offs": offs} if len(args) < 3 else {}), **more
        )
    out = factories.zeros(len(input), stack.size(2), dtype=input.dtype, device=stack.remote_device)
    with enable_torch_function(), torch.autocast(out.device.type, enabled=False):
        for expert, (first, end) in enumerate(zip([0, *ends], ends, strict=False)):
            if first < end:
                out[first:end].copy_(torch.mm(input[first:end], stack[expert]))
    return out


def _index(cls: Any, stack: Any, indices: list[Any]) -> Any:
    """For quantized experts, of which the result then holds each once."""
    if not _is_stack(stack) or not (whole := stack.whole()).format or len(indices) != 1:
        return NotImplemented
    (index,), found, count = indices, Layout.of(stack).among_matrices(Layout.of(whole)), len(whole)
    if (
        not found
        or found.places != ((count,), (1,), 0)
        or index.dtype not in (torch.int32, torch.int64)
    ):
        return NotImplemented
    if not index.numel() or not -count <= int(index.min()) <= int(index.max()) < count:
        return NotImplemented
    if whole.stored_as.rows_together:
        wanted, index = (index % count).unique(return_inverse=True)
        with inference_mode(False):
            data = read_runs(whole, wanted.tolist())
            used = whole.stored_as.decode(data, Layout.of(whole).stacked((len(wanted),)))
    else:
        used = whole.on_host()
    used = used if whole.streamer.device.is_host else used.copied(whole.streamer.device)
    return (used.mT if found.is_transposed else used)[index]


FUNCTIONS = {grouped_mm_function: _grouped_mm}
OPERATORS = {aten.index.Tensor: _index}
