"""Watches the result of every operation that a model runs."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from remotetensor._torch.modes import disable_torch_function, torch_function_enabled
from remotetensor._torch.tensors import is_wrapper
from remotetensor.core import storage
from remotetensor.dispatch.call_info import CallInfo, Function, name_of, tensors_in
from remotetensor.profiler.module_stack import ModuleStack

# Or set only some, in a tensor whose others may never have been.
_LEAVE_VALUES_UNSET = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    *("new", "resize", "resize_as", "index_copy", "index_put", "scatter"),
}


class Place(NamedTuple):
    """Pairs an operation with the same one in another run, even if the runs differ elsewhere."""

    module: str
    op: str
    occurrence: int


class Recorder(TorchFunctionMode):
    """Calls `on_result` with each operation's place, and the values that it computed."""

    def __init__(self, on_result: Callable[[Place, list[torch.Tensor]], None]) -> None:
        super().__init__()
        self._on_result = on_result
        self._stack = ModuleStack()
        self._seen: Counter[tuple[str, str]] = Counter()

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        op, operator = name_of(func), getattr(func, "overloadpacket", func)
        if torch_function_enabled() and name_of(operator) not in _LEAVE_VALUES_UNSET:
            with disable_torch_function():
                if values := _computed(tensors_in(result), func, args, kwargs):
                    modules = self._stack.current()
                    key = (modules[-1] if len(modules) > 1 else "", op)
                    self._seen[key] += 1
                    self._on_result(Place(*key, self._seen[key]), values)
        return result


def _computed(
    results: list[torch.Tensor], func: Function, args: Any, kwargs: dict[str, Any]
) -> list[torch.Tensor]:
    """Leaves out views, whose values were compared when they were computed."""

    def has_values(tensor: torch.Tensor) -> bool:
        return storage.has_ordinary_memory(tensor) and not (tensor.is_meta or is_wrapper(tensor))

    results = list(filter(has_values, results))
    if not results or CallInfo(func, args, kwargs).written:
        return results
    read = {t.untyped_storage() for t in tensors_in(*args, *kwargs.values()) if has_values(t)}
    return [tensor for tensor in results if tensor.untyped_storage() not in read]
