"""The weights of a frozen graph, and what has been computed from them."""

import weakref

import torch

from remotetensor import storage
from remotetensor.quantization.weight import QuantizedWeight
from remotetensor.tensor import RemoteTensor
from remotetensor.torch_internals import dispatch_off, inference_mode
from remotetensor.wrapped import WrappedWeight


class Snapshot:
    """Graphs that are traced from one function for different shapes share one of these."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.derived = weakref.WeakValueDictionary[bytes, torch.Tensor]()
        """Folded constants, by a digest of how they were computed."""
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def of(self, weight: torch.Tensor) -> torch.Tensor:
        """Its values when this was first asked."""
        if id(weight) not in self._copies:
            with inference_mode(False), torch.no_grad():
                self._copies[id(weight)] = (weight, self._copy(weight))
        return self._copies[id(weight)][1]

    def _copy(self, weight: torch.Tensor) -> torch.Tensor:
        if isinstance(weight, QuantizedWeight):
            return weight.copied(self.device)
        with dispatch_off():
            if isinstance(
                weight, WrappedWeight
            ):  # Offloaded, perhaps: a copy would defeat the purpose.
                return weight
            if not storage.has_ordinary_memory(weight):
                return weight.detach().clone()
        return RemoteTensor.from_torch(weight, self.device)
