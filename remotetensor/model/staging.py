"""Holds the weights of a model that is being loaded, until it is known which of them fit."""

from pathlib import Path

from torch import Tensor

from remotetensor._torch.modes import disable_torch_function
from remotetensor.backend import Device, host
from remotetensor.model.heap import Trimmer
from remotetensor.weights.base import parts_of
from remotetensor.weights.offloaded.offloaded_weight import OffloadedWeight
from remotetensor.weights.offloaded.streamer import Streamer

_BYTES_BETWEEN_TRIMS = 1 << 24


def room_for(device: Device, max_memory: int | None) -> int:
    """The bytes of host memory in which the weights of a model for that device may wait."""
    room = host().free_memory() // 2
    return min(room, max_memory) if max_memory is not None and device.is_host else room


class Staging:
    """They wait in memory while they fit `room`, and then in a file in `folder`."""

    def __init__(self, room: int, folder: Path | None) -> None:
        self.streamer = Streamer(host(), None, folder)
        self._room, self._trimmer = room, Trimmer(_BYTES_BETWEEN_TRIMS)

    def hold(self, weight: Tensor, may_offload: bool, may_stay: bool = True) -> Tensor:
        size = sum(part.nbytes for part in parts_of(weight))
        if may_offload and (size > self._room or not may_stay):
            with disable_torch_function():
                weight = OffloadedWeight.of(weight, self.streamer)
        else:
            self._room -= size
        self._trimmer.note(size)
        return weight
