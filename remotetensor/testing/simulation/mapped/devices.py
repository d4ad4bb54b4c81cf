"""A mapped kind of device as an `Accelerator`. Its tensors are RemoteTensors in its own memory."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy

from remotetensor import backend
from remotetensor._torch.devices import no_torch_function
from remotetensor._torch.modes import functorch_active, torch_function_enabled
from remotetensor.core import factories, storage
from remotetensor.core.tensor import PLAIN_TYPES, RemoteTensor, as_remote, make_plain, make_remote
from remotetensor.dispatch.call_info import CallInfo, Function
from remotetensor.dispatch.fallback import moves
from remotetensor.testing.simulation import context, rules
from remotetensor.testing.simulation.accelerator import HOST, Accelerator, Place
from remotetensor.testing.simulation.mapped import lazy, names
from remotetensor.testing.simulation.mode import answer

# Made on the device at once, so a size past its capacity never touches the host's memory.
_FACTORIES = {
    getattr(torch, name): getattr(factories, name)
    for name in ("empty", "zeros", "ones", "full", "rand", "randn")
}

_tensor: Any = Tensor

# What torch lets a lazy module's tensors do, and where the device matters.
_ASKED_OF_LAZY = (
    *(_tensor.device.__get__, _tensor.is_cpu.__get__, _tensor.data.__get__, Tensor.get_device),
    *(Tensor.to, Tensor.cpu, Tensor.half, Tensor.float, Tensor.double),
)


def device_mode(kind: type[backend.Device]) -> contextlib.AbstractContextManager[None]:
    """Makes a mapped kind a torch device, with CUDA's rules for placement."""
    return context.simulating(kind, lambda: _Mapped(kind))


class _Mapped(Accelerator):
    def __init__(self, kind: type[backend.Device]) -> None:
        super().__init__(kind.kind, kind.count())
        self._kind = kind
        self._devices = [backend.get_device(f"{kind.kind}:{i}") for i in range(self.count)]
        self._special_calls: dict[Any, Callable[..., Any]] = {
            _tensor.data.__set__: self._set_data,
            Tensor.share_memory_: lambda x: NotImplemented if self.place_of(x) is None else x,
            **{func: functools.partial(self._ask_lazy, func) for func in _ASKED_OF_LAZY},
        }

    def device(self, index: int | None) -> Any:
        return names.DeviceName(self.kind, index)

    def index_of(self, device: Any = None) -> int:
        if device is not None and not self.is_named(device):
            raise ValueError(f"expected an {self.kind.upper()}, not {device!r}")
        return super().index_of(device)

    def no_such_device(self, number: str) -> Exception:
        return ValueError(f"there is no device '{self.kind}:{number}': use one of {self._devices}")

    def current(self) -> int:
        return self._kind.current_index()

    def select(self, index: int) -> None:
        self._devices[index].make_current()

    def is_own_code(self) -> bool:
        return not torch_function_enabled()

    def place_of(self, tensor: Tensor) -> Place:
        """A plain tensor is the host's even on a device's memory, as `as_plain` gives it.

        That is, unless it is one of autograd's.
        """
        is_autograds = self.selection.in_autograd and backend.mapped_device_of(tensor)
        if not (isinstance(tensor, RemoteTensor) or is_autograds):
            return None
        device = backend.device_of(tensor)
        return device.index if isinstance(device, self._kind) else None

    def can_check(self, call: CallInfo[Tensor]) -> bool:
        """A torch.func transform's tensors do not tell their device, and sparse ones have none."""
        with no_torch_function():
            return not functorch_active() and all(map(storage.has_ordinary_memory, call.operands))

    def run(self, call: CallInfo[Tensor], places: Sequence[Place]) -> Any:
        if self.selection.in_autograd and rules.thread.is_checked:
            for tensor, place in zip(call.operands, places, strict=True):
                if place is not None and type(tensor) is Tensor:
                    make_remote(tensor)  # Or its results would be the host's.
        return call.run()

    def run_at(self, place: Place, call: CallInfo[Tensor]) -> Any:
        func, args, kwargs = call.function, call.args, call.kwargs
        if place is None:
            result = func(*args, **kwargs | {"device": str(kwargs["device"])})
            return result if result.is_meta else result.cpu()
        device = self._devices[place]
        if func in _FACTORIES:
            return _FACTORIES[func](*args, **kwargs | {"device": device})
        return moves.run_on(device, call)

    def copy_to(self, place: Place, tensor: Tensor, **conversion: Any) -> Tensor:
        converted = tensor.to(HOST, **conversion)
        if place is None:
            return as_remote(converted).cpu()
        return moves.moved(converted, self._devices[place])

    def special_calls(self) -> dict[Any, Callable[..., Any]]:
        return self._special_calls

    def _set_data(self, tensor: Tensor, data: Tensor) -> None:
        """This is how `Module.to` moves a parameter. Its class has to follow its memory."""
        was_on_device, is_on_device = (self.place_of(x) is not None for x in (tensor, data))
        tensor.data = data
        if is_on_device and is_lazy(tensor):
            lazy.make_on_device(tensor)
        elif is_on_device and type(tensor) in PLAIN_TYPES:
            make_remote(tensor)
        elif was_on_device and not isinstance(data, RemoteTensor):
            make_plain(tensor)

    def _ask_lazy(self, func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not is_lazy(tensor):
            return NotImplemented
        result = answer(self, func, (lazy.memory_of(tensor), *args), kwargs)
        return result if func == _tensor.data.__get__ else lazy.like(tensor, result)

    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        """Autograd's temporaries are the host's, so only what users' code is given is checked."""
        with self.in_autograd(), rules.unchecked_placement():
            yield

    def users_backward(self, place: Place) -> None:
        rules.thread.is_checked = True

    def builtin_backward(self) -> None:
        rules.thread.is_checked = not self.selection.in_autograd

    def allocate(self, index: int, size: int) -> UntypedStorage:
        return self._devices[index].allocate(size)

    def on_loaded(self, tensor: Tensor) -> None:
        if type(tensor) is Tensor and backend.mapped_device_of(tensor):
            make_remote(tensor)

    def memory_stats(self, index: int) -> dict[str, Any]:
        allocated, reserved, peak, _ = self._devices[index].memory_stats()
        return {
            "allocated_bytes": {"all": {"current": allocated, "peak": peak}},
            "reserved_bytes": {"all": {"current": reserved, "peak": max(reserved, peak)}},
        }

    def memory_info(self, index: int) -> tuple[int, int]:
        device = self._devices[index]
        return device.free_memory(), device.memory_stats().capacity

    def reset_peak(self, index: int) -> None:
        backend.reset_peak_memory(self._devices[index])

    def empty_cache(self) -> None:
        for device in self._devices:
            device.empty_cache()

    def install(self, undo: contextlib.ExitStack) -> None:
        def variable(cls: type, *args: Any, **kwargs: Any) -> Any:
            """`Variable(x)` makes a plain alias, without a call that a mode would see."""
            self.on_loaded(alias := type.__call__(cls, *args, **kwargs))
            return alias

        names.install(self, undo)
        undo.callback(delattr, meta := type(torch.autograd.Variable), "__call__")
        meta.__call__ = variable  # type: ignore[assignment]
