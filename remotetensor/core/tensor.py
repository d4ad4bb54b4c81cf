"""RemoteTensor: a torch.Tensor whose operations go to our kernels."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex

import torch

from remotetensor import backend, profiler
from remotetensor._torch.compiler import (
    admit_to_compiled_graphs,
    hide_from_dynamo,
    is_being_compiled,
)
from remotetensor._torch.modes import disable_torch_function, torch_function_enabled
from remotetensor._torch.native import INTERFACE
from remotetensor._torch.tensors import PARAMETER_FLAG, is_legacy_batched
from remotetensor.core import storage, views

# Dynamo inlines these, and then finds `__torch_function__` on a RemoteTensor even with dispatch
# off. A view is plain to it. A method that is looked up comes as its `__get__`.
_PYTHON_METHODS = tuple(
    getattr(torch.Tensor, name)
    for name in [
        "__floordiv__",
        "__ipow__",
        "__len__",
        "__pow__",
        "__rdiv__",
        "__reversed__",
        "__rfloordiv__",
        "__rlshift__",
        "__rmatmul__",
        "__rmod__",
        "__rpow__",
        "__rrshift__",
        "__rsub__",
        "istft",
        "norm",
        "split",
        "stft",
        "unflatten",
    ]
)


TRAINABLE_FLAG = "was_trainable"
"""The attribute of a weight that is frozen only because it is, or was, quantized."""


def _run_in_torch(
    cls: type,
    func: Callable[..., Any],
    types: Iterable[type],
    args: Iterable[Any] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    with disable_torch_function():
        if (method := getattr(func, "__self__", func)) in _PYTHON_METHODS:
            args = [x.view_as(x) if isinstance(x, RemoteTensor) else x for x in args]
            if method is not func:
                return getattr(args[0], method.__name__)
        return func(*args, **(kwargs or {}))


hide_from_dynamo(_run_in_torch)


class TracedAsPython(classmethod):  # type: ignore[type-arg]
    """Calls go to the C function that it wraps. Dynamo cannot trace C, and reads `__func__`."""

    @property
    def __func__(self) -> Callable[..., Any]:
        # Done here, not on import, to leave torch alone unless it compiles a RemoteTensor.
        if is_being_compiled():
            admit_to_compiled_graphs(RemoteTensor)
        return _run_in_torch


class RemoteTensor(torch.Tensor):
    """A tensor on one of `rt.devices()`. It can be used wherever a torch.Tensor can."""

    __torch_function__ = TracedAsPython(backend.native.torch_function)

    def __new__(cls, *args: Any, requires_grad: bool | None = None, **kwargs: Any) -> Any:
        """Libraries remake a parameter as `type(parameter)(data, requires_grad=...)`."""
        if requires_grad is None:
            return super().__new__(cls, *args, **kwargs)
        return torch.nn.Parameter(args[0], requires_grad)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            vars(self).pop(TRAINABLE_FLAG, None)
        elif name == "data" and isinstance(value, RemoteTensor):
            return value._assign_to(self)
        super().__setattr__(name, value)
        if name == "data" and type(value) in PLAIN_TYPES and torch_function_enabled():
            views.note_assigned(value)

    def _assign_to(self, target: torch.Tensor) -> None:
        """`target.data = self`, which a wrapped weight has its own way to do."""
        object.__setattr__(target, "data", self)

    @staticmethod
    def from_torch(x: torch.Tensor, device: backend.DeviceName | None = None) -> "RemoteTensor":
        """Copies `x`, bit for bit, to a device: by default, the one it is on.

        Gradients flow back through the copy, as they do through `Tensor.to`.
        """
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"from_torch takes a torch.Tensor, not {type(x).__name__}")
        with disable_torch_function():
            if x.is_meta or not storage.has_ordinary_memory(x):
                raise ValueError(
                    "from_torch takes a dense tensor with data: this one is sparse, nested, "
                    "quantized or on the meta device"
                )
            source = backend.device_of(x)
            target = backend.get_device(source if device is None else device)
            with profiler.timed("" if source is target else "transfer", "a copy between devices"):
                result = target.copy(storage.empty_like(x, target), x)
            profiler.record_transfer(source, target, result.nbytes)
            if result.grad_fn and source is not target and (source.is_mapped or target.is_mapped):
                result.grad_fn.register_hook(functools.partial(_send_gradients, source))
            return wrap(result)

    def to_torch(self) -> torch.Tensor:
        """A plain tensor on the same memory, or a copy from a mapped device. It has gradients."""
        if torch.compiler.is_dynamo_compiling() or not backend.mapped_device_of(self):
            return self.as_plain()
        with disable_torch_function():
            profiler.record_transfer(backend.device_of(self), backend.host(), self.nbytes)
            return self.clone()

    def as_plain(self) -> torch.Tensor:
        """A plain tensor on the same memory, on any device. Its reads are not counted."""
        if torch.compiler.is_dynamo_compiling():
            return self.view_as(self)  # Dynamo refuses as_subclass, and its results are plain.
        return self.as_subclass(torch.Tensor)

    @property
    def remote_device(self) -> str:
        """The name of the device that holds this tensor."""
        return backend.device_of(self).name

    def set_(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """As in torch. Overridden because torch does not send it to `__torch_function__`."""
        before = self.detach()
        try:
            return super().set_(*args, **kwargs)
        except RuntimeError:
            self.data = before  # A failed resize leaves the larger shape on the small buffer.
            if not args or not torch.is_storage(args[0]) or args[0].resizable():
                raise
        return super().set_(args[0].clone(), *args[1:], **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        with disable_torch_function():
            text: str = super().__repr__(tensor_contents=tensor_contents)  # type: ignore[call-arg]
        closing = ")" * (2 if isinstance(self, torch.nn.Parameter) else 1)
        body = text.removesuffix(closing)
        return f"{body}, remote_device='{self.remote_device}'{closing}"

    def __format__(self, format_spec: str) -> str:
        # torch formats a single number only if the type is exactly torch.Tensor.
        return (
            format(self.item(), format_spec)
            if self.dim() == 0
            else object.__format__(self, format_spec)
        )

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickles as a plain tensor, so the file opens without remotetensor."""
        with disable_torch_function():
            plain = self.detach()
        attributes = dict(vars(self))
        was_trainable = attributes.pop(TRAINABLE_FLAG, False)
        if attributes.pop(PARAMETER_FLAG, False):
            plain = torch.nn.Parameter(plain, self.requires_grad or was_trainable)
        else:
            plain.requires_grad_(self.requires_grad)
        vars(plain).update(attributes)
        return plain.__reduce_ex__(protocol)

    def __copy__(self) -> "RemoteTensor":
        with disable_torch_function():
            copied = self.detach().requires_grad_(self.requires_grad)
        vars(copied).update(vars(self))
        return wrap(copied)

    def __deepcopy__(self, memo: dict[Any, Any]) -> "RemoteTensor":
        is_parameter = isinstance(self, torch.nn.Parameter)
        with disable_torch_function():
            if not self.is_leaf:
                raise RuntimeError("only graph leaves can be deep-copied, in torch as here")
            source = self.detach().resolve_conj().resolve_neg()
        # As in torch, copies share memory where their originals do, unless they are parameters.
        copied = (
            RemoteTensor.from_torch(source)
            if is_parameter
            else wrap(_on_copied_storage(source, backend.device_of(self), memo))
        )
        memo[id(self)] = copied.requires_grad_(self.requires_grad)
        if not is_parameter and self.grad is not None:
            copied.grad = copy.deepcopy(self.grad, memo)
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied


PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
ORDINARY_TYPES = (*PLAIN_TYPES, RemoteTensor)
"""The exact types that give no call a meaning of their own."""


def _send_gradients(
    device: backend.Device, gradients: Iterable[torch.Tensor | None], _: object
) -> tuple[torch.Tensor | None, ...]:
    """Autograd takes a mapped device for the host, and would leave a move's gradient there."""
    return tuple(
        RemoteTensor.from_torch(x, device).as_plain()
        if x is not None and backend.mapped_device_of(x)
        else x
        for x in gradients
    )


def as_remote(tensor: torch.Tensor) -> torch.Tensor:
    """A RemoteTensor on the same memory, so that calls on it reach our kernels."""
    if isinstance(tensor, RemoteTensor) or is_legacy_batched(tensor):
        return tensor
    return tensor.as_subclass(RemoteTensor)


def wrap(tensor: torch.Tensor) -> RemoteTensor:
    """Turns a plain tensor that nobody else holds into a RemoteTensor, in place."""
    tensor.__class__ = RemoteTensor
    return tensor  # type: ignore[return-value]


def make_remote(tensor: torch.Tensor) -> None:
    """As `wrap`, for a tensor that may be a parameter and must stay one."""
    if type(tensor) is torch.nn.Parameter:
        setattr(tensor, PARAMETER_FLAG, True)
    wrap(tensor)


def make_plain(tensor: torch.Tensor) -> None:
    """Undoes `make_remote`."""
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    tensor.__class__ = torch.nn.Parameter if is_parameter else torch.Tensor
    vars(tensor).pop(PARAMETER_FLAG, None)
    if vars(tensor).pop(TRAINABLE_FLAG, False):
        tensor.requires_grad_(tensor.is_floating_point())
    if tensor.is_leaf and isinstance(tensor.grad, RemoteTensor):
        with disable_torch_function():
            tensor.grad = tensor.grad.clone()


def _on_copied_storage(
    tensor: torch.Tensor, device: backend.Device, memo: dict[Any, Any]
) -> torch.Tensor:
    original = tensor.untyped_storage()
    copies = memo.setdefault(RemoteTensor, {})
    if original not in copies:
        copies[original] = device.allocate(original.nbytes())
        copies[original].copy_(original)
    return storage.view_like(tensor, copies[original])


backend.native.connect_to_torch(INTERFACE, RemoteTensor)
