"""What the tracer must know of the calls that torch's own Python makes.

A name that torch lacks is left out. A call of its successor then only stops a trace.
"""

import importlib
import sys
import types
from typing import Any

import torch

from remotetensor._torch.lookup import GRAPHS, private


def _present(names: str) -> list[Any]:
    homes = (torch._C, getattr(torch._C, "_functorch", None))
    return [
        vars(home)[x] for x in names.split() for home in homes if x in getattr(home, "__dict__", ())
    ]


# A graph runs only outside every mode, and each of these is undone before traced code returns.
HARMLESS_CALLS = _present("""
    _has_torch_function _has_torch_function_unary _has_torch_function_variadic _log_api_usage_once
    _get_tracing_state _is_tracing _are_functorch_transforms_active unwrap_if_dead
    _is_torch_function_mode_enabled _is_torch_function_enabled _len_torch_function_stack
    _get_function_stack_at
    _len_torch_dispatch_stack
    _set_grad_enabled _is_fwd_grad_enabled is_legacy_batchedtensor _has_storage
    is_autocast_enabled set_autocast_enabled get_autocast_dtype set_autocast_dtype
    is_autocast_cache_enabled set_autocast_cache_enabled clear_autocast_cache
    autocast_increment_nesting autocast_decrement_nesting _is_autocast_available
    _is_any_autocast_enabled
    _get_privateuse1_backend_name _cuda_getDeviceCount _xpu_getDeviceCount
    _cuda_isCurrentStreamCapturing _xpu_isCurrentStreamCapturing _get_default_device
""")

SETTINGS = _present("""
    _get_deterministic_algorithms _get_cudnn_enabled _get_mkldnn_enabled is_anomaly_enabled
    _get_float32_matmul_precision
""")

SWITCHES = {
    setter: getter
    for name in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    for setter in _present(f"_set_sdp_use_{name}")
    for getter in _present(f"_get_{name}_sdp_enabled")
}
"""Each with the function that reads it. They choose among kernels that give the same results."""

MAKING_TENSORS = (torch.from_numpy, torch.frombuffer, getattr(torch.Tensor, "_make_subclass", None))
"""They do not reach `__torch_function__`, and their results become constants."""

OPERATION_HOMES = [
    getattr(torch._C, name, None)
    for name in ("_VariableFunctions", "_nn", "_linalg", "_fft", "_special")
]

_INFERENCE_MODE = _present("_InferenceMode")
HARMLESS_CALLS += [
    vars(x)[name].__func__ for x in _INFERENCE_MODE for name in ("__enter__", "__exit__")
]

# With the class of the methods that pybind11 binds.
STATELESS = [*_present("_VariableFunctionsClass"), type(vars(torch.DispatchKey)["__int__"])]


without_modes = private("torch._C.DisableTorchFunction", GRAPHS)
HIDING_CALLS = _present("DisableTorchFunction DisableTorchFunctionSubclass")
"""Contexts in which calls on real tensors would go unrecorded."""

VERSION = torch.Tensor._version

FROM_IMPORT = importlib.__import__.__globals__["_handle_fromlist"].__code__

NEW_FUNCTION: Any = getattr(vars(type(torch.autograd.Function)).get("__init__"), "__code__", None)
"""It runs as a custom Function is defined, and only gives that a number."""

_OPERATORS = vars(importlib.import_module(type(torch.ops).__module__))


# Once Dynamo has compiled anything, it notes each new module in a table of weak references.
_TAGGING = "torch._dynamo.mutation_guard"
WEAK_CONTAINERS = ("torch.utils.weak", "torch._dynamo.utils")


def is_bookkeeping(frame: types.FrameType) -> bool:
    """Whether it finds or calls something in `torch.ops`, or is Dynamo noting a new module."""
    scope = frame.f_globals
    is_tagging = frame.f_code.co_name == "tag" and scope.get("__name__") == _TAGGING
    return scope is _OPERATORS or is_tagging


def is_dynamos_table(cls: type) -> bool:
    return cls is getattr(sys.modules.get(_TAGGING), "GenerationTracker", None)


def is_enumeration(cls: type) -> bool:
    """Whether it is one of those that torch binds from C++."""
    return type(cls) is type(torch.DispatchKey) and "__members__" in vars(cls)
