"""What it takes to follow torch's tensors and calls for a simulated device."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from remotetensor._torch.lookup import SIMULATION, needed_for, private

no_torch_function = private("torch._C.DisableTorchFunction", SIMULATION)
"""For modes as well as subclasses."""
parse_to = private("torch._C._nn._parse_to", SIMULATION)
printed = private("torch._tensor_str._str", SIMULATION)
_function_modes = private("torch.overrides._get_current_function_mode_stack", SIMULATION)
_factories = private("torch.utils._device._device_constructors", SIMULATION)


def replace(undo: contextlib.ExitStack, values: Mapping[str, Any]) -> None:
    """Sets dotted names, whether they exist or not, until `undo` is closed."""
    from unittest import mock

    for name, value in values.items():
        undo.enter_context(mock.patch(name, value, create=True))


def is_mode_on_stack(kind: type) -> bool:
    return any(isinstance(mode, kind) for mode in _function_modes())


def is_factory(function: Callable[..., Any]) -> bool:
    """Whether it makes its result on the default device."""
    return function in _factories()


@needed_for(SIMULATION)
def default_device() -> torch.device | None:
    """What `torch.set_default_device` or `with torch.device(...)` has set for this thread."""
    contexts = [x for x in _function_modes() if isinstance(x, torch.utils._device.DeviceContext)]
    return contexts[-1].device if contexts else None


@needed_for(SIMULATION)
def storages_of(tensor: Tensor) -> list[UntypedStorage]:
    """Those that hold its values, first, and its indices. A transform's tensor has another's."""
    with no_torch_function():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        if tensor.is_meta:
            return []
        try:
            return [tensor.untyped_storage()]
        except (NotImplementedError, RuntimeError):
            with torch._C._DisableTorchDispatch():
                return [part.untyped_storage() for part in _sparse_parts(tensor)]


def _sparse_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.layout == torch.sparse_coo:
        return [tensor._values(), tensor._indices()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.detach().values(), tensor.crow_indices(), tensor.col_indices()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.detach().values(), tensor.ccol_indices(), tensor.row_indices()]
    return []


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    return next(iter(storages_of(tensor)), None)


class OperatorMode(TorchDispatchMode):
    """Sees the operators inside a call. It is quicker to enter than a mode is by `with`."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled in a simulation.

    def run_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_torch_function():
            return self.run_operator(func, args, kwargs or {})

    def is_pushed(self) -> bool:
        count = torch._C._len_torch_dispatch_stack()
        return any(torch._C._get_dispatch_stack_at(i) is self for i in range(count))

    @contextlib.contextmanager
    def pushed(self) -> Iterator[None]:
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)
