"""Run PyTorch models on faster native kernels: `model = rt.accelerate(model)`."""

__version__ = "0.1.0"

from remotetensor import dispatch, functional, npu, testing
from remotetensor.accelerate import accelerate, restore
from remotetensor.backend import (
    MemoryStats,
    devices,
    empty_cache,
    memory_stats,
    reset_peak_memory,
    synchronize,
)
from remotetensor.files.csv_reader import from_csv
from remotetensor.files.saving import load, save
from remotetensor.graph import Graph, GraphError, trace
from remotetensor.offload import BudgetError, OffloadedWeight
from remotetensor.overrides import implements
from remotetensor.profiler import FallbackError, Profile, profile, strict
from remotetensor.quantization import QuantizedWeight, quantize
from remotetensor.tensor import RemoteTensor

# Last, so that `rt.tensor` is the factory and not the module of that name.
from remotetensor.factories import (  # isort: skip
    arange,
    empty,
    from_dlpack,
    from_numpy,
    full,
    ones,
    rand,
    randn,
    tensor,
    zeros,
)

dispatch.install()

__all__ = [
    "BudgetError",
    "FallbackError",
    "Graph",
    "GraphError",
    "MemoryStats",
    "OffloadedWeight",
    "Profile",
    "QuantizedWeight",
    "RemoteTensor",
    "accelerate",
    "arange",
    "devices",
    "empty",
    "empty_cache",
    "from_csv",
    "from_dlpack",
    "from_numpy",
    "full",
    "functional",
    "implements",
    "load",
    "memory_stats",
    "npu",
    "ones",
    "profile",
    "quantize",
    "rand",
    "randn",
    "reset_peak_memory",
    "restore",
    "save",
    "strict",
    "synchronize",
    "tensor",
    "testing",
    "trace",
    "zeros",
]
