"""The calling thread's state: which handlers, modes, tracers and transforms see a call."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from remotetensor._torch.lookup import (
    CORE,
    GRAPHS,
    WRAPPED_WEIGHTS,
    needed_for,
    private,
)

_T = TypeVar("_T")

# The public forms of these two are Python, which would slow each call on a wrapped weight.
jit_tracing: Callable[[], bool] = private("torch._C._is_tracing", CORE)
inference_mode = private("torch._C._InferenceMode", CORE)
disable_torch_function = private("torch._C.DisableTorchFunctionSubclass", CORE)
enable_torch_function = private("torch._C._EnableTorchFunction", "Graphs and offloading")
torch_function_enabled = private("torch._C._is_torch_function_enabled", CORE)
function_mode_enabled = private("torch._C._is_torch_function_mode_enabled", CORE)
dispatch_mode_count = private("torch._C._len_torch_dispatch_stack", CORE)
functorch_active = private("torch._C._are_functorch_transforms_active", CORE)
modes_off = private("torch.utils._python_dispatch._disable_current_modes", CORE)
autocast_off = private("torch._C._DisableAutocast", "Quantizing and tracing")
operators_unhandled = private("torch._C._DisableTorchDispatch", WRAPPED_WEIGHTS)
forward_gradients_enabled = private("torch._C._is_fwd_grad_enabled", GRAPHS)
"""They are not in a custom Function's forward."""
NO_TORCH_FUNCTION = private("torch._C._disabled_torch_function_impl", "from_pretrained")

# Without it every pass counts as hooked, and so takes torch's own gradient formulas.
_saved_tensors_hooks = private(
    "torch._C._autograd._top_saved_tensors_default_hooks", "Native training", lambda _: (id, id)
)


def saved_tensors_hook() -> object:
    """The function that packs the tensors which autograd saves, or None."""
    hooks = _saved_tensors_hooks(True)
    return hooks and hooks[0]


_set_grad_enabled = private("torch._C._set_grad_enabled", CORE)


def without_gradients(function: Callable[..., _T], *args: Any) -> _T:
    """`torch.no_grad` is Python, so a Ctrl-C at its edge would leave gradients off for good."""
    was_enabled = torch.is_grad_enabled()
    try:
        _set_grad_enabled(False)
        return function(*args)
    finally:
        _set_grad_enabled(was_enabled)


def is_watched() -> bool:
    """Whether a tracer, a function transform or a dispatch mode sees the operators that run."""
    return bool(dispatch_mode_count() or functorch_active() or jit_tracing())


class _Thread(threading.local):
    ignored_level = -1
    """Torch's own level of forward-mode AD is the whole process's, so it cannot be turned off."""


_thread = _Thread()


def forward_ad_is_ignored() -> bool:
    return _thread.ignored_level == _forward_ad_level()


def _forward_ad_level() -> int:
    return getattr(torch.autograd.forward_ad, "_current_level", 0)


_functorch_off = private(
    "torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack", "vmap over a checkpoint"
)


@contextlib.contextmanager
def transforms_off() -> Iterator[None]:
    """For code whose tensors are older than `torch.func`'s transforms and forward-mode AD."""
    outer, _thread.ignored_level = _thread.ignored_level, _forward_ad_level()
    try:
        with _functorch_off() if functorch_active() else contextlib.nullcontext():
            yield
    finally:
        _thread.ignored_level = outer


@needed_for(WRAPPED_WEIGHTS)
def views_tracked() -> contextlib.AbstractContextManager[Any]:
    """Inside `__torch_dispatch__`, makes a view share its base's version counter, as outside."""
    return torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.ADInplaceOrView, False)


_get_tracing_state = private("torch._C._get_tracing_state", "Exporting wrapped weights to ONNX")
_set_tracing_state = private("torch._C._set_tracing_state", "Exporting wrapped weights to ONNX")


@contextlib.contextmanager
def jit_tracing_off() -> Iterator[None]:
    state = _get_tracing_state()
    _set_tracing_state(None)
    try:
        yield
    finally:
        _set_tracing_state(state)


_pop_function_mode = private("torch.overrides._pop_mode_temporarily", "Calibration")
_function_mode_count = private("torch._C._len_torch_function_stack", "Calibration")


@contextlib.contextmanager
def function_modes_off() -> Iterator[None]:
    """A default device is one of them. Subclasses keep their `__torch_function__`."""
    with contextlib.ExitStack() as stack:
        for _ in range(_function_mode_count()):
            stack.enter_context(_pop_function_mode())
        yield


def fake_mode_active() -> bool:
    """A fake mode is a dispatch mode, so the usual answer needs no more private names."""
    return bool(dispatch_mode_count()) and _has_fake_mode()


@needed_for("Profiling under a dispatch mode")
def _has_fake_mode() -> bool:
    return torch._guards.active_fake_mode() is not None
