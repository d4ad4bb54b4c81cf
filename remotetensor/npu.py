"""The simulated NPUs, "npu:0" and "npu:1". See docs/npu.md."""

import contextlib
from collections.abc import Iterator

from remotetensor.backend.npu import Npu
from remotetensor.backend.npu.hardware import PRESETS, Hardware
from remotetensor.backend.npu.settings import Settings, configure, settings
from remotetensor.testing.device_mode import mode

# The CPU's native operations that the NPU lacks. It lacks all of them in float64.
_ON_HOST = """
    cat stack embedding embedding_bag gather index_select index_copy double
    rnn_tanh rnn_relu gru lstm conv_transpose1d conv_transpose2d grouped_mm
"""
OPERATIONS_ON_HOST = frozenset(_ON_HOST.split())

__all__ = [
    "OPERATIONS_ON_HOST",
    "PRESETS",
    "Hardware",
    "Settings",
    "configure",
    "device_mode",
    "settings",
]


@contextlib.contextmanager
def device_mode() -> Iterator[None]:
    """Makes "npu" a torch device on this thread, with CUDA's rules for placement."""
    with mode.device_mode(Npu):
        yield
