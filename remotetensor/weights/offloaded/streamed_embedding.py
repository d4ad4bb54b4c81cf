"""Embedding look-ups, which read only the rows of an offloaded table that are asked for."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor import profiler
from remotetensor._torch.modes import enable_torch_function, is_watched
from remotetensor.backend import device_for
from remotetensor.core.tensor import RemoteTensor, wrap
from remotetensor.dispatch.autograd.support import Formula, as_output
from remotetensor.dispatch.call_info import CallInfo
from remotetensor.dispatch.placement import require_one_device
from remotetensor.weights.layout import Layout
from remotetensor.weights.offloaded.streamed_matmul import off_device


def look_up(cls: Any, input: Any, weight: Any, **options: Any) -> Any:
    """For `F.embedding`, which passes on all of its options, by keyword."""
    padding = options["padding_idx"]
    if type(weight) is not cls or options["max_norm"] is not None or is_watched():
        return NotImplemented
    if not _is_supported(input, weight, padding or 0):
        return NotImplemented
    call: CallInfo[Tensor] = CallInfo(F.embedding, (input, weight), None)
    require_one_device(call, call.devices)
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return _rows(input, weight)
    unlearnt = -1 if padding is None else padding % len(weight)
    return _LookUp.apply(weight, input, unlearnt, options["scale_grad_by_freq"], options["sparse"])


def _is_supported(index: Any, weight: Any, padding: int) -> bool:
    """Whatever is not is left to torch, with its errors."""
    return (
        weight.dim() == 2
        and weight.is_contiguous()
        and weight.stored_as.rows_together > 0
        and isinstance(index, Tensor)
        and index.dtype in (torch.int32, torch.int64)
        and index.numel() > 0
        and 0 <= int(index.min()) <= int(index.max()) < (rows := weight.size(0))
        and -rows <= padding < rows
    )


def read_runs(weight: Any, runs: list[int]) -> Tensor:
    """The bytes of these runs of `rows_together` rows, one after another, on the host."""
    size = weight.stored.size // -(-len(weight) // weight.stored_as.rows_together)
    data = torch.empty(len(runs), size, dtype=torch.uint8, device="cpu")
    for run, target in zip(runs, data, strict=True):
        weight.stored.source.part(run * size, size).read_into(target)
    return data.view(-1)


def _rows(input: Tensor, weight: Any) -> Tensor:
    """Looks them up on the host, in a table of only the runs of rows that hold them."""
    index, step, cols = input.cpu(), weight.stored_as.rows_together, weight.size(1)
    wanted, places = (index // step).unique(return_inverse=True)
    layout = Layout((len(wanted) * step, cols), (cols, 1), 0, weight.dtype)
    table = weight.stored_as.decode(read_runs(weight, wanted.tolist()), layout)
    reported: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if type(table) is Tensor and weight.streamer.device.is_host:
        wrap(table)
    elif type(table) is Tensor:
        reported = profiler.falling_back("embedding", weight.FALLBACK_REASON)
    with reported, enable_torch_function():
        rows = F.embedding(places * step + index % step, table)
    device = device_for([input, weight])
    return rows if device.is_host else RemoteTensor.from_torch(rows, device)


class _LookUp(Formula):
    @staticmethod
    def forward(ctx: Any, table: Tensor, index: Tensor, *options: Any) -> Tensor:
        ctx.save_for_backward(index)
        ctx.options, ctx.device = (len(table), *options), table.device
        return as_output(_rows(index, table))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands = (off_device(x).to(ctx.device) for x in (grad, *ctx.saved_tensors))
        table = torch.ops.aten.embedding_backward(*operands, *ctx.options)
        return table, *(None for _ in ctx.options)
