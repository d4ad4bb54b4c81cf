"""The mode that sees each of a thread's torch calls, and those that it answers itself."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from remotetensor._torch.devices import is_mode_on_stack, parse_to, printed
from remotetensor._torch.modes import torch_function_enabled
from remotetensor.core.tensor import RemoteTensor
from remotetensor.dispatch.call_info import CallInfo, Function
from remotetensor.dispatch.overrides import redispatching, run_handlers
from remotetensor.testing.simulation import autocast, calls, gradients, rules
from remotetensor.testing.simulation.accelerator import HOST, Accelerator, entered

_tensor: Any = Tensor
_OURS_OR_LAZY = (RemoteTensor, nn.UninitializedParameter, nn.UninitializedBuffer)
_redispatching = functools.cache(redispatching)

# The commonest calls that neither make a tensor nor depend on its device.
_METADATA = {
    *(_tensor.shape.__get__, _tensor.dtype.__get__, _tensor.ndim.__get__, _tensor.layout.__get__),
    *(_tensor.requires_grad.__get__, _tensor.is_sparse.__get__, _tensor.is_leaf.__get__),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.is_floating_point),
    *(Tensor.untyped_storage, Tensor.data_ptr, Tensor.is_contiguous, Tensor.__len__),
    *(Tensor.__hash__, _tensor.grad_fn.__get__, _tensor.data.__set__),
}


class SimulationMode(TorchFunctionMode):
    """It answers for the devices in force, so on a thread that outlives them it does nothing."""

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        devices = next(reversed(entered), None)
        if devices is None or (devices.is_own_code() and func is not torch.device):
            return func(*args, **kwargs)
        if devices.sees_subclasses and any(map(_handles_calls, types)) and torch_function_enabled():
            return NotImplemented  # Its handler gets the call, and we get the calls that it makes.
        own = devices.special_calls().get(func)
        if own and (result := own(*args, **kwargs)) is not NotImplemented:
            return result
        if func in _METADATA:
            return func(*args, **kwargs)
        return answer(devices, func, args, kwargs)


def _handles_calls(kind: type) -> bool:
    """Whether it is another library's subclass of Tensor, or a class that acts as one."""
    return kind is not Tensor and not issubclass(kind, _OURS_OR_LAZY)


def answer(devices: Accelerator, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    special = _SPECIAL.get(func)
    if special and (result := special(devices, *args, **kwargs)) is not NotImplemented:
        return result
    if autocast.is_composite(func) and devices.autocast_dtype():
        with SimulationMode():
            return _redispatching(func)(*args, **kwargs)
    return calls.run(devices, CallInfo(func, args, kwargs))


def is_simulating() -> bool:
    """Whether this thread's next call would reach the mode. Inside a call it would not."""
    return is_mode_on_stack(SimulationMode)


def _torch_device(devices: Accelerator, *args: Any, **kwargs: Any) -> Any:
    name, index = (*args, *kwargs.values(), None, None)[:2]
    if "index" in kwargs:
        name, index = kwargs.get("type", name), kwargs["index"]
    if not devices.is_named(name):
        return torch.device(*args, **kwargs)
    # Torch checks the spelling, under a name that it knows.
    text = str(name) if isinstance(name, str | torch.device) else f"{devices.kind}:{name}"
    try:
        known = text.replace(devices.kind, HOST.type, 1)
        parsed = torch.device(known) if index is None else torch.device(known, index)
    except RuntimeError as error:
        raise RuntimeError(str(error).replace(HOST.type, devices.kind, 1)) from None
    return devices.device(parsed.index)


def _parse_to(devices: Accelerator, *args: Any, **kwargs: Any) -> Any:
    """How `Module.to` reads its arguments."""
    device = args[0] if args else kwargs.get("device", kwargs.get("tensor"))
    if isinstance(device, Tensor):
        return (calls.device_of(devices, device), *parse_to(*args, **kwargs)[1:])
    if not devices.is_named(device):
        return parse_to(*args, **kwargs)
    rest = parse_to(HOST, *args[1:], **kwargs) if args else parse_to(**kwargs | {"device": HOST})
    return (_torch_device(devices, device), *rest[1:])


def _to_host(devices: Accelerator, tensor: Tensor, **options: Any) -> Any:
    return calls.to(devices, tensor, HOST, **options)


def _get_device(devices: Accelerator, tensor: Tensor) -> int:
    return -1 if (place := devices.place_of(tensor)) is None else place


def _numpy(devices: Accelerator, tensor: Tensor, *_: Any, force: bool = False, **__: Any) -> Any:
    if (place := devices.place_of(tensor)) is None:
        return NotImplemented
    if force:
        return devices.copy_to(None, tensor.detach()).numpy(force=True)
    message = (
        f"can't convert {devices.device(place)} device type tensor to numpy. Use Tensor.cpu() to "
        "copy the tensor to host memory first."
    )
    raise TypeError(*rules.misplaced(devices, message, [(tensor, place)]).args)


def _only_on_host(devices: Accelerator, tensor: Tensor, *_: Any) -> Any:
    if devices.place_of(tensor) is not None:
        raise TypeError("apply_ and map_ are only implemented on CPU tensors")
    return NotImplemented


def _histc(devices: Accelerator, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """CUDA counts integers, which the host refuses. Mixtures of experts rely on that."""
    if input.is_floating_point() or devices.place_of(input) is None or "out" in kwargs:
        return NotImplemented
    with SimulationMode():
        return input.double().histc(*args, **kwargs).to(input.dtype)


def _set_grad(devices: Accelerator, tensor: Tensor, gradient: Any) -> Any:
    if isinstance(gradient, Tensor) and rules.thread.is_checked:
        place, found = devices.place_of(tensor), devices.place_of(gradient)
        if place != found:
            own, other = devices.device_at(place), devices.device_at(found)
            message = (
                f"attempting to assign a gradient with device type '{other.type}' to a tensor with "
                f"device type '{own.type}': found at least two devices, {own} and {other}!"
            )
            raise rules.misplaced(devices, message, [(tensor, place), (gradient, found)])
    tensor.grad = gradient


def _register_hook(devices: Accelerator, tensor: Tensor, hook: Function) -> Any:
    return tensor.register_hook(gradients.checked_hook(devices, devices.place_of(tensor), hook))


def _run_pass(func: Function, devices: Accelerator, *args: Any, **kwargs: Any) -> Any:
    """Hooks, custom Functions and recomputation need the mode."""
    with SimulationMode(), devices.backward_pass():
        return run_handlers(func, args, kwargs)


def _backward(devices: Accelerator, *args: Any, **kwargs: Any) -> Any:
    gradients.check_roots(devices, args[0], kwargs.get("grad_tensors"))
    return _run_pass(torch.autograd.backward, devices, *args, **kwargs)


def _grad(devices: Accelerator, outputs: Any, inputs: Any, **kwargs: Any) -> Any:
    gradients.check_roots(devices, outputs, kwargs.get("grad_outputs"))
    found = _run_pass(torch.autograd.grad, devices, outputs, inputs, **kwargs)
    if not all(isinstance(x, Tensor) for x in inputs):
        return found
    return gradients.placed(devices, found, [devices.place_of(x) for x in inputs])


def _repr(devices: Accelerator, tensor: Tensor, *, tensor_contents: Any = None) -> Any:
    if devices.place_of(tensor) is None:
        return NotImplemented
    with SimulationMode():
        return printed(tensor, tensor_contents=tensor_contents)


def _format(devices: Accelerator, tensor: Tensor, spec: str) -> Any:
    if spec or tensor.dim() == 0 or devices.place_of(tensor) is None:
        return NotImplemented
    with SimulationMode():
        return str(tensor)


def _record_stream(devices: Accelerator, tensor: Tensor, *_: Any, **__: Any) -> None:
    if devices.place_of(tensor) is None:
        raise NotImplementedError(
            "Could not run 'aten::record_stream' with arguments from the 'CPU' backend"
        )


_SPECIAL: dict[Any, Callable[..., Any]] = {
    torch.device: _torch_device,
    parse_to: _parse_to,
    _tensor.device.__get__: calls.device_of,
    _tensor.is_cpu.__get__: lambda devices, x: devices.place_of(x) is None and x.is_cpu,
    Tensor.get_device: _get_device,
    torch.get_device: _get_device,
    Tensor.to: calls.to,
    Tensor.cpu: _to_host,
    Tensor.type: calls.legacy_type,
    Tensor.type_as: calls.to,
    Tensor.pin_memory: calls.pin,
    Tensor.is_pinned: calls.is_pinned,
    Tensor.record_stream: _record_stream,
    Tensor.numpy: _numpy,
    Tensor.__array__: _numpy,
    Tensor.__repr__: _repr,
    Tensor.__format__: _format,
    Tensor.apply_: _only_on_host,
    Tensor.map_: _only_on_host,
    Tensor.histc: _histc,
    torch.histc: _histc,
    _tensor.grad.__set__: _set_grad,
    Tensor.register_hook: _register_hook,
    Tensor.backward: functools.partial(_run_pass, Tensor.backward),
    torch.autograd.backward: _backward,
    torch.autograd.grad: _grad,
}
