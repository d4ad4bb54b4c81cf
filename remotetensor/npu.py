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
    """Makes "npu" a torch device, with CUDA's rules for placement."""
    with devices.device_mode(Npu):
        yield
