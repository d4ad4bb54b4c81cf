"""`device_mode`: a simulated device as accelerator code expects a torch device to be."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from remotetensor import backend
from remotetensor._torch.devices import default_device_for, is_checkpointing, parses_a_device
from remotetensor._torch.modes import torch_function_enabled
from remotetensor.core import factories
from remotetensor.core.tensor import PLAIN_TYPES, RemoteTensor, make_plain, make_remote
from remotetensor.dispatch.call_info import CallInfo, Function
from remotetensor.dispatch.fallback import moves
from remotetensor.dispatch.overrides import run_handlers
from remotetensor.testing.device_mode import lazy, torch_device
from remotetensor.testing.device_mode.rules import check_placement, place_of

# Made on the device at once, so a size past its capacity never touches the host's memory.
_FACTORIES = {
    getattr(torch, name): getattr(factories, name)
    for name in ("empty", "zeros", "ones", "full", "rand", "randn")
}

_PASSES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def _refuse_numpy(device: str) -> None:
    raise TypeError(
        f"can't convert {device} device type tensor to numpy. Use Tensor.cpu() to copy the tensor "
        "to host memory first."
    )


_torch_tensor: Any = Tensor

# What a tensor on the device answers, given the device's name.
_ANSWERS: dict[Function, Callable[[str], Any]] = {
    _torch_tensor.device.__get__: torch.device,
    _torch_tensor.is_cpu.__get__: lambda _: False,
    Tensor.get_device: lambda device: torch.device(device).index,
    Tensor.numpy: _refuse_numpy,
    Tensor.__array__: _refuse_numpy,
}


# What torch lets a lazy module's tensors do, and where the device matters.
_ASKED_OF_LAZY = {
    *_ANSWERS,
    *(Tensor.to, Tensor.cpu, Tensor.half, Tensor.float, Tensor.double),
    _torch_tensor.data.__get__,
} - {Tensor.numpy, Tensor.__array__}


def _is_on_device(tensor: Any) -> bool:
    return isinstance(tensor, RemoteTensor) and backend.device_of(tensor).is_mapped


def _with_index_named(call: CallInfo[Tensor], kind: str) -> CallInfo[Tensor]:
    """As on CUDA, a number stands for that device, so `x.to(rank)` works."""
    func, args, kwargs = call.function, call.args, call.kwargs
    if type(kwargs.get("device")) is int:
        return CallInfo(func, args, kwargs | {"device": f"{kind}:{kwargs['device']}"})
    if func is Tensor.to and len(args) > 1 and type(args[1]) is int:
        return CallInfo(func, (args[0], f"{kind}:{args[1]}", *args[2:]), kwargs)
    return call


def _set_data(tensor: Tensor, data: Tensor) -> None:
    """This is how `Module.to` moves a parameter. Its class has to follow its memory."""
    was_on_device = _is_on_device(tensor)
    tensor.data = data
    if _is_on_device(data) and is_lazy(tensor):
        lazy.make_on_device(tensor)
    elif _is_on_device(data) and type(tensor) in PLAIN_TYPES:
        make_remote(tensor)
    elif was_on_device and not isinstance(data, RemoteTensor):
        make_plain(tensor)


def _type(kind: str, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A legacy type, such as `torch.FloatTensor`, names a device too."""
    if isinstance(dtype, torch.dtype):
        return NotImplemented
    if dtype is None:
        name = tensor.type()
        return name.replace("torch.", f"torch.{kind}.") if _is_on_device(tensor) else name
    if isinstance(dtype, str) and dtype.startswith(f"torch.{kind}."):
        result = tensor.type(dtype.replace(f".{kind}", ""), *args, **kwargs)
        return result if _is_on_device(result) else moves.moved(result, backend.get_device(kind))
    return tensor.cpu().type(dtype, *args, **kwargs) if _is_on_device(tensor) else NotImplemented


def _histc(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """CUDA counts integers, which the host refuses. Mixtures of experts rely on that."""
    if input.is_floating_point() or not _is_on_device(input) or "out" in kwargs:
        return NotImplemented
    return input.double().histc(*args, **kwargs).to(input.dtype)


class _DeviceMode(TorchFunctionMode):
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._special: dict[Function, Function] = {
            Tensor.type: functools.partial(_type, kind),
            Tensor.histc: _histc,
            torch.histc: _histc,
        }

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch_function_enabled():  # Our own code, which wants the host's view.
            return func(*args, **kwargs)
        if args and is_lazy(args[0]) and func in _ASKED_OF_LAZY:
            return self._run_on_lazy(func, args, kwargs)
        answers = func in _ANSWERS and _is_on_device(args[0]) and not kwargs.get("force")
        # Checkpointing compares the answer with one that it got inside a call, without the mode.
        if answers and not is_checkpointing(sys._getframe(1)):
            return _ANSWERS[func](place_of(args[0]).name)
        if func == _torch_tensor.data.__set__:
            return _set_data(*args)
        if func in _PASSES:
            # Hooks and recomputation need the mode, but autograd's temporaries are the host's.
            with self, unchecked_placement():
                return run_handlers(func, args, kwargs)
        call = _with_index_named(CallInfo(func, args, kwargs), self._kind)
        if (result := _run_if_moving(call)) is not NotImplemented:
            return result
        special = self._special.get(func)
        if special and (result := special(*args, **kwargs)) is not NotImplemented:
            return result
        if _thread.checks_placement:
            check_placement(call)
        return call.run()

    def _run_on_lazy(self, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.__torch_function__(func, (), (lazy.memory_of(args[0]), *args[1:]), kwargs)
        return result if func == _torch_tensor.data.__get__ else lazy.like(args[0], result)


def _run_if_moving(call: CallInfo[Tensor]) -> Any:
    func, args, kwargs = call.function, call.args, call.kwargs
    if func in (Tensor.to, Tensor.type_as) and len(call.operands) > 1:
        other = call.operands[1]
        if _is_on_device(other) or _is_on_device(args[0]):
            func, args = Tensor.to, (args[0], place_of(other).name, other.dtype, *args[2:])
            call = CallInfo(func, args, {k: v for k, v in kwargs.items() if v is not other})
    device = call.device_argument or default_device_for(func)
    starts_on_device = any(map(_is_on_device, args[:1]))
    if func is torch.tensor and starts_on_device:
        device = device or place_of(args[0]).name
    kind = backend.kind_of(device)
    if parses_a_device(func):
        return NotImplemented
    if kind and kind.is_mapped:
        if func in _FACTORIES:
            return _FACTORIES[func](*args, **kwargs | {"device": device})
        return moves.run_on(backend.get_device(device), call)
    if not (starts_on_device and isinstance(device, str | torch.device)):
        return NotImplemented
    if func is Tensor.to:
        return moves.converted(call).cpu().to(device)
    result = func(*args, **kwargs | {"device": str(device)})
    return result if result.is_meta else result.cpu().to(device)


class _Thread(threading.local):
    in_mode = False
    checks_placement = True


_thread = _Thread()


@contextlib.contextmanager
def unchecked_placement() -> Iterator[None]:
    """Lets host tensors be operands again, as they may outside the mode."""
    before, _thread.checks_placement = _thread.checks_placement, False
    try:
        yield
    finally:
        _thread.checks_placement = before


@contextlib.contextmanager
def device_mode(kind: type[backend.Device]) -> Iterator[None]:
    """Makes a mapped kind a torch device on this thread, with CUDA's rules for placement."""
    if _thread.in_mode:
        yield
        return
    torch_device.register(kind)
    _thread.in_mode = True
    try:
        with _DeviceMode(kind.kind):
            yield
    finally:
        _thread.in_mode = False
