"""`device_mode`: the NPU as accelerator code expects a torch device to be."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from remotetensor import _torch, backend
from remotetensor.backend import interrupts
from remotetensor.core import factories
from remotetensor.core.tensor import PLAIN_TYPES, RemoteTensor, make_plain, make_remote
from remotetensor.dispatch.call_info import Function, tensors_in
from remotetensor.dispatch.fallback import moves
from remotetensor.dispatch.overrides import run_handlers
from remotetensor.testing.device_mode import lazy, torch_device
from remotetensor.testing.device_mode.rules import check_placement, place_of

# Made in the arena at once, so a size past its capacity never touches the host's memory.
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

# What a tensor on an NPU answers, given the device's name.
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


def _is_on_npu(tensor: Any) -> bool:
    return isinstance(tensor, RemoteTensor) and place_of(tensor).startswith("npu")


def _with_index_named(func: Function, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """As on CUDA, a number stands for that device, so `x.to(rank)` works."""
    if type(kwargs.get("device")) is int:
        return args, kwargs | {"device": f"npu:{kwargs['device']}"}
    if func is Tensor.to and len(args) > 1 and type(args[1]) is int:
        return (args[0], f"npu:{args[1]}", *args[2:]), kwargs
    return args, kwargs


def _to(args: Any, kwargs: dict[str, Any], device: Any) -> Any:
    result = moves.converted_in_place_of_moving(args, kwargs)
    if moves.names_npu(device):
        return moves.moved(result, backend.resolve_device(device))
    return result.cpu().to(device)


def _set_data(tensor: Tensor, data: Tensor) -> None:
    """This is how `Module.to` moves a parameter. Its class has to follow its memory."""
    was_on_npu = _is_on_npu(tensor)
    tensor.data = data
    if _is_on_npu(data) and is_lazy(tensor):
        lazy.make_on_npu(tensor)
    elif _is_on_npu(data) and type(tensor) in PLAIN_TYPES:
        make_remote(tensor)
    elif was_on_npu and not isinstance(data, RemoteTensor):
        make_plain(tensor)


def _type(tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A legacy type, such as `torch.FloatTensor`, names a device too."""
    if isinstance(dtype, torch.dtype):
        return NotImplemented
    if dtype is None:
        name = tensor.type()
        return name.replace("torch.", "torch.npu.") if _is_on_npu(tensor) else name
    if isinstance(dtype, str) and dtype.startswith("torch.npu."):
        result = tensor.type(dtype.replace(".npu", ""), *args, **kwargs)
        return result if _is_on_npu(result) else moves.moved(result, backend.resolve_device("npu"))
    return tensor.cpu().type(dtype, *args, **kwargs) if _is_on_npu(tensor) else NotImplemented


def _histc(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """CUDA counts integers, which the host refuses. Mixtures of experts rely on that."""
    if input.is_floating_point() or not _is_on_npu(input) or "out" in kwargs:
        return NotImplemented
    return input.double().histc(*args, **kwargs).to(input.dtype)


_AS_ON_CUDA: dict[Function, Function] = {
    Tensor.type: _type,
    Tensor.histc: _histc,
    torch.histc: _histc,
}


class _DeviceMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not _torch.dispatch_enabled():  # Our own code, which wants the host's view.
            return func(*args, **kwargs)
        if args and is_lazy(args[0]) and func in _ASKED_OF_LAZY:
            return self._run_on_lazy(func, args, kwargs)
        answers = func in _ANSWERS and _is_on_npu(args[0]) and not kwargs.get("force")
        # Checkpointing compares the answer with one that it got inside a call, without the mode.
        if answers and not _torch.checkpoint_is_asking():
            return _ANSWERS[func](place_of(args[0]))
        if func == _torch_tensor.data.__set__:
            return _set_data(*args)
        if func in _PASSES:
            # Hooks and recomputation need the mode, but autograd's temporaries are the host's.
            with interrupts.in_mode(self), unchecked_placement():
                return run_handlers(func, args, kwargs)
        args, kwargs = _with_index_named(func, args, kwargs)
        if (result := self._run_if_moving(func, args, kwargs)) is not NotImplemented:
            return result
        if (
            func in _AS_ON_CUDA
            and (result := _AS_ON_CUDA[func](*args, **kwargs)) is not NotImplemented
        ):
            return result
        if _thread.checks_placement:
            check_placement(func, args, kwargs)
        return func(*args, **kwargs)

    def _run_on_lazy(self, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.__torch_function__(func, (), (lazy.memory_of(args[0]), *args[1:]), kwargs)
        return result if func == _torch_tensor.data.__get__ else lazy.like(args[0], result)

    def _run_if_moving(self, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in (Tensor.to, Tensor.type_as):
            other = next(iter(tensors_in(*args[1:2], *kwargs.values())), None)
            if other is not None and (_is_on_npu(other) or _is_on_npu(args[0])):
                func, args = Tensor.to, (args[0], place_of(other), other.dtype, *args[2:])
                kwargs = {k: v for k, v in kwargs.items() if v is not other}
        device = moves.device_argument(func, args, kwargs) or _torch.default_device_for(func)
        starts_on_npu = any(map(_is_on_npu, args[:1]))
        if func is torch.tensor and starts_on_npu:
            device = device or place_of(args[0])
        leaves_npu = starts_on_npu and isinstance(device, backend.DeviceName)
        if func in _torch.DEVICE_PARSERS or not (moves.names_npu(device) or leaves_npu):
            return NotImplemented
        if func is Tensor.to:
            return _to(args, kwargs, device)
        if not moves.names_npu(device):
            result = func(*args, **kwargs | {"device": str(device)})
            return result if result.is_meta else result.cpu().to(device)
        if func in _FACTORIES:
            return _FACTORIES[func](*args, **kwargs | {"device": device})
        return moves.made_on(backend.resolve_device(device), func, args, kwargs)


class _Thread(threading.local):
    in_mode = False
    checks_placement = True


_thread = _Thread()


@interrupts.context
def unchecked_placement() -> Iterator[None]:
    """Lets host tensors be operands again, as they may outside the mode."""
    before, _thread.checks_placement = _thread.checks_placement, False
    try:
        yield
    finally:
        _thread.checks_placement = before


@interrupts.context
def device_mode() -> Iterator[None]:
    """Makes "npu" a torch device on this thread, with CUDA's rules for placement."""
    if _thread.in_mode:
        yield
        return
    torch_device.register()
    _thread.in_mode = True
    try:
        with interrupts.in_mode(_DeviceMode()):
            yield
    finally:
        _thread.in_mode = False
