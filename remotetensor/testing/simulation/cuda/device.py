"""What `rt.accelerate(model, "cuda")` and our other functions find under `simulate_cuda`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.modes import enable_torch_function, torch_function_enabled
from remotetensor.backend import Support
from remotetensor.backend.cuda.memory import InTorchMemory
from remotetensor.core.tensor import RemoteTensor
from remotetensor.dispatch.call_info import CallInfo
from remotetensor.testing.simulation.accelerator import Place
from remotetensor.testing.simulation.cuda.gpus import Gpus
from remotetensor.testing.simulation.mode import SimulationMode
from remotetensor.weights.base import WrappedWeight

_IN_TORCH = Support("a simulated GPU runs torch's kernels")


class GpusWithOurTensors(Gpus):
    """A quantized or offloaded weight does its own work, and has to see the GPUs as it does."""

    def place_of(self, tensor: Tensor) -> Place:
        if not isinstance(tensor, WrappedWeight):
            return super().place_of(tensor)
        with enable_torch_function(), SimulationMode():
            name = tensor.remote_device
        return self.index_of(name) if self.is_named(name) else None

    def can_check(self, call: CallInfo[Tensor]) -> bool:
        """A model that `accelerate` has put on a GPU takes the host's tensors too."""
        remote = (x for x in call.operands if isinstance(x, RemoteTensor))
        return all(self.place_of(x) is None for x in remote)

    def run(self, call: CallInfo[Tensor], places: Sequence[Place]) -> Any:
        placed = zip(call.operands, places, strict=True)
        weights = [(x, at) for x, at in placed if at is not None and isinstance(x, WrappedWeight)]
        if not (weights and torch_function_enabled()):
            return super().run(call, places)
        kind: Any = type(weights[0][0])
        with self.placing(weights[0][1]), SimulationMode():
            return kind.__torch_function__(call.function, (kind,), call.args, call.kwargs)

    def copy_to(self, place: Place, tensor: Tensor, **conversion: Any) -> Tensor:
        if not isinstance(tensor, WrappedWeight):
            return super().copy_to(place, tensor, **conversion)
        with enable_torch_function(), SimulationMode():
            copied: Tensor = tensor.copied(self.device_at(place)).to(**conversion)
        return copied


class SimulatedGpu(InTorchMemory):
    """It also keeps our CUDA kernels from a real GPU."""

    kind = "cuda"

    @classmethod
    def count(cls) -> int:
        return torch.cuda.device_count()

    @classmethod
    def current_index(cls) -> int:
        return torch.cuda.current_device()

    def supports(self, op: str) -> Support:
        return _IN_TORCH

    def supports_graphs(self) -> Support:
        return _IN_TORCH

    def synchronize(self) -> None:
        pass
