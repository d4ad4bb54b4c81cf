"""How each kind of device receives bytes ahead of their use."""

from collections.abc import Callable

import torch
from torch import Tensor

from remotetensor import backend, profiler
from remotetensor.backend import native
from remotetensor.core import storage
from remotetensor.weights.offloaded.sources import Source

Arrival = Callable[[], Tensor]
"""Waits for a transfer, and gives the bytes on the device."""


def _buffer(device: str, size: int) -> Tensor:
    return storage.bytes_of(backend.allocate(device, size), 0, size)


def send(source: Source, size: int, device: str) -> Arrival:
    buffer = _buffer(device, size)
    if device.startswith("cuda"):
        return _send_to_gpu(source, buffer)
    if device == "cpu":
        source.read_into(buffer)
        return lambda: buffer

    native.start_prefetch(size)

    def arrive() -> Tensor:
        source.read_into(buffer)  # Only the clock runs ahead, so no write in between is missed.
        native.finish_prefetch(size)
        profiler.charge("stream")
        return buffer

    return arrive


_copy_streams: dict[torch.device, torch.cuda.Stream] = {}


def _send_to_gpu(source: Source, buffer: Tensor) -> Arrival:
    if buffer.device not in _copy_streams:
        _copy_streams[buffer.device] = torch.cuda.Stream(buffer.device)
    copying = _copy_streams[buffer.device]
    # The memory may last have held a weight that a kernel in the queue has yet to read.
    copying.wait_stream(torch.cuda.current_stream(buffer.device))
    with torch.cuda.stream(copying):
        source.read_into(buffer)
    copied = copying.record_event()

    def arrive() -> Tensor:
        torch.cuda.current_stream(buffer.device).wait_event(copied)
        return buffer

    return arrive
