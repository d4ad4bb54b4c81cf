"""A copy of a wrapped weight's values, for where torch would give an alias of the weight."""

from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from remotetensor._torch.compiler import untraced
from remotetensor._torch.modes import disable_torch_function, inference_mode, operators_unhandled
from remotetensor._torch.tensors import (
    PARAMETER_FLAG,
    increment_versions,
    is_wrapper,
    make_subclass,
    tree_leaves,
    tree_map_only,
)
from remotetensor.dispatch.call_info import CallInfo
from remotetensor.weights.identity import become
from remotetensor.weights.writes import Write


class StateEntry(Tensor):
    """It has real memory, so any library can read it. A write to it, or to a view of it, is made
    on the weight's present values and reaches the weight. Its copies and pickles are plain."""

    __torch_function__ = torch.nn.Parameter.__torch_function__

    origin: tuple[Any, Tensor]
    """An alias of the weight, and the plain tensor with all of its values."""

    @staticmethod
    def of(values: Tensor, origin: tuple[Any, Tensor]) -> "StateEntry":
        with inference_mode(False):
            entry: StateEntry = make_subclass(StateEntry, values)
        entry.origin = origin
        return entry

    @staticmethod
    def own_names() -> tuple[str, ...]:
        return ("origin",)

    def plain(self) -> Tensor:
        """On the same memory."""
        with operators_unhandled(), inference_mode(False):
            return self.data

    @classmethod
    @untraced
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], StateEntry):
            with operators_unhandled():
                return func(*args, **kwargs)
        call: CallInfo[Tensor] = CallInfo(func, args, kwargs)
        written = [x for x in call.written if isinstance(x, StateEntry)]
        linked = [x for x in written if x.untyped_storage() is x.origin[1].untyped_storage()]
        origins = {id(x.origin): x.origin for x in linked}.values()
        plain_args, plain_kwargs = tree_map_only(StateEntry, StateEntry.plain, (args, kwargs))
        with disable_torch_function():
            for weight, values in origins:
                values.copy_(weight)
            result = func(*plain_args, **plain_kwargs)
            if origins and call.is_collective:
                tree_leaves(result)[-1].wait()
            for weight, values in origins:
                _write_back(weight, values, Write.by(call))
        if isinstance(call.viewed, StateEntry):
            return tree_map_only(Tensor, lambda view: StateEntry.of(view, args[0].origin), result)
        return result

    def __setattr__(self, name: str, value: Any) -> None:
        if name == PARAMETER_FLAG:  # As in `load_state_dict(assign=True)`: it is another model's.
            become(self, torch.nn.Parameter(self.plain(), self.requires_grad))
        else:
            super().__setattr__(name, value)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.plain().numpy(force=force)
        array.flags.writeable = False  # A write would not reach the weight.
        return array

    def apply_(self, callable: Callable[..., Any]) -> Tensor:
        return self.copy_(self.clone().apply_(callable))

    def tolist(self) -> Any:
        return self.plain().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __format__(self, format_spec: str) -> str:
        return format(self.plain(), format_spec)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        return self.plain().__deepcopy__(memo)  # type: ignore[no-any-return]


def _write_back(weight: Any, values: Tensor, write: Write) -> None:
    if not is_wrapper(weight):  # An earlier update has made it float.
        return increment_versions([weight.copy_(values)])
    try:
        weight.write(values.to(weight.device), write)
    finally:
        values.copy_(weight)  # They may have been rounded, or refused.
    weight.catch_up()
