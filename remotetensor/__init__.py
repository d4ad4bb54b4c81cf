"""Run PyTorch models on faster native kernels: `model = rt.accelerate(model)`."""

__version__ = "0.2.0"

from remotetensor import functional, npu, testing
from remotetensor.backend import (
    MemoryStats,
    devices,
    empty_cache,
    memory_stats,
    reset_peak_memory,
    synchronize,
)
from remotetensor.core.factories import (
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
from remotetensor.core.tensor import RemoteTensor
from remotetensor.dispatch import routes
from remotetensor.dispatch.overrides import implements
from remotetensor.graph import Graph, GraphError, trace
from remotetensor.io.csv_reader import from_csv
from remotetensor.model.accelerate import accelerate, restore
from remotetensor.model.explain import explain
from remotetensor.model.huggingface import registration
from remotetensor.model.huggingface.loading import from_pretrained
from remotetensor.model.huggingface.saving import save_pretrained
from remotetensor.model.offload_plan import BudgetError
from remotetensor.model.saving import load, save
from remotetensor.profiler import FallbackError, Profile, profile, strict
from remotetensor.weights.offloaded.offloaded_weight import OffloadedWeight
from remotetensor.weights.quantized.quantized_weight import QuantizedWeight, quantize

routes.install()
registration.register_when_imported()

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
    "explain",
    "from_csv",
    "from_dlpack",
    "from_numpy",
    "from_pretrained",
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
    "save_pretrained",
    "strict",
    "synchronize",
    "tensor",
    "testing",
    "trace",
    "zeros",
]
