"""The simulated NPUs, "npu:0" and "npu:1". See docs/npu.md."""

import contextlib
from collections.abc import Iterator

from remotetensor.backend import native
from remotetensor.backend.npu import Npu
from remotetensor.backend.npu.hardware import PRESETS, Hardware
from remotetensor.backend.npu.settings import Settings, configure, settings
from remotetensor.model.npu import estimate, estimate_token
from remotetensor.profiler.npu import Estimate
from remotetensor.testing.simulation.mapped import devices

# The CPU's native operations that the NPU lacks. It lacks all of them in float64.
OPERATIONS_ON_HOST = frozenset(op for op in native.operations() if not Npu(0).supports(op))

__all__ = [
    "OPERATIONS_ON_HOST",
    "PRESETS",
    "Estimate",
    "Hardware",
    "Settings",
    "configure",
    "device_mode",
    "estimate",
    "estimate_token",
    "settings",
]


@contextlib.contextmanager
def device_mode() -> Iterator[None]:
    """Makes "npu" a torch device, with CUDA's rules for placement.

    `.npu()`, `torch.npu`, `torch.accelerator`, autocast, generators and `map_location` take it.
    `torch.npu.set_device(1)` makes "npu" mean "npu:1" on its thread, also after the mode ends.
    Tensors then stay on the NPU, and torch calls their device "cpu".

    Random numbers are the host's, and `torch.save` writes host tensors. Placement is not checked in
    torch's own backward formulas, `torch.func` transforms, TorchScript or `torch.export`, nor for
    sparse or nested tensors.
    """
    with devices.device_mode(Npu):
        yield
