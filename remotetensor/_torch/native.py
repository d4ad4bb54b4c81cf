"""What the native module is given of torch, under the names that csrc/bindings/torch.cpp reads."""

import functools
import sys
import types
import warnings
from typing import Any

import torch

from remotetensor._torch import modes, profiling
from remotetensor._torch.lookup import MissingInTorch, needed_for
from remotetensor._torch.tensors import increment_versions

if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"remotetensor needs torch 2.11 or later, but this is {torch.__version__}")

_LEVEL = sys.intern("_current_level")


@needed_for("Running native kernels")
def _mode_queries() -> tuple[Any, Any, dict[str, Any]]:
    getattr(torch.autograd.forward_ad, _LEVEL)
    is_included, key = (
        torch._C._dispatch_tls_is_dispatch_key_included,
        torch.DispatchKey.PreDispatch,
    )
    pre_dispatch = functools.partial(is_included, key)
    return torch._C._is_any_autocast_enabled, pre_dispatch, vars(torch.autograd.forward_ad)


try:
    _autocast, _pre_dispatch, _forward_ad = _mode_queries()
except MissingInTorch as missing:
    # A kernel must not run under a mode, so one that cannot be asked about counts as on.
    warnings.warn(str(missing), stacklevel=1)
    _autocast, _pre_dispatch, _forward_ad = lambda: True, lambda: True, {_LEVEL: 0}


def _tensor_and_address() -> tuple[torch.Tensor, int] | None:
    """Any tensor, and the address of its TensorImpl."""
    tensor = torch.empty(0, device="cpu")
    address = getattr(tensor, "_cdata", None)
    return (tensor, address) if isinstance(address, int) else None


INTERFACE = types.SimpleNamespace(
    torch=torch,
    exchange_api=torch.Tensor.__dlpack_c_exchange_api__,
    extension_path=torch._C.__file__,
    disable_torch_function=modes.disable_torch_function,
    torch_function_enabled=modes.torch_function_enabled,
    function_mode_enabled=modes.function_mode_enabled,
    dispatch_mode_count=modes.dispatch_mode_count,
    functorch_active=modes.functorch_active,
    increment_versions=increment_versions,
    jit_tracing=modes.jit_tracing,
    autocast_enabled=_autocast,
    pre_dispatch_active=_pre_dispatch,
    forward_ad_is_ignored=modes.forward_ad_is_ignored,
    forward_ad_state=_forward_ad,
    forward_ad_level_name=_LEVEL,
    profiler_state=profiling.PROFILER_STATE,
    profiler_flag_name=profiling.PROFILER_FLAG,
    profiler_event=profiling.profiler_event,
    # Only a short cut: without it, the modes are asked about in every call.
    dispatch_keys_symbol="_ZN3c104impl26raw_local_dispatch_key_setE",
    # Another: without these, `Tensor.is_neg` is called.
    is_neg_symbol="_ZN2at6native6is_negERKNS_6TensorE",
    tensor_and_address=_tensor_and_address,
)
