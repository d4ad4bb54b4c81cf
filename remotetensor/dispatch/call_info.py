"""What can be told of a call of a torch function from its name, its arguments and its result."""

import types
from collections.abc import Callable
from typing import Any

import torch

from remotetensor._torch import tree_leaves, tree_map_only, written_arguments
from remotetensor.core import storage

Function = Callable[..., Any]

_AUGMENTED = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_IN_PLACE_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _AUGMENTED.split())}


def name_of(function: Function) -> str:
    """What a profile calls a torch function: `add` for `Tensor.add_` and `Tensor.__add__` too."""
    return str(getattr(function, "__name__", function)).strip("_")


def tensors_in(*values: Any) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found


def is_in_place(function: Function, kwargs: dict[str, Any]) -> bool:
    """Whether, by torch's conventions for names, the call writes to its first argument."""
    name = getattr(function, "__name__", "").partition(".")[0]  # An overload is `add_.Tensor`.
    underscored = name.endswith("_") and not name.endswith("__")
    return underscored or name in _IN_PLACE_OPERATORS or bool(kwargs.get("inplace"))


def written_by(function: Function, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return tensors_in(args[:1] if is_in_place(function, kwargs) else (), kwargs.get("out"))


def written_by_operator(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The same for an ATen operator. A collective's schema does not say that it writes."""
    if operator.namespace == "c10d" and operator.overloadpacket.__name__.endswith("_"):
        return tree_leaves(args[0])
    return tree_leaves(written_arguments(operator, args, kwargs))


def map_new_tensors(convert: Callable[[torch.Tensor], Any], result: Any, operands: Any) -> Any:
    """Converts the plain, dense tensors in a result, except those that were passed in."""

    def visit(tensor: torch.Tensor) -> Any:
        if type(tensor) is not torch.Tensor or any(tensor is x for x in tree_leaves(operands)):
            return tensor
        is_dense = storage.has_ordinary_memory(tensor) and not tensor.is_meta
        return convert(tensor) if is_dense else tensor

    return tree_map_only(torch.Tensor, visit, result)


def opened(function: Function) -> Function:
    """A twin of a torch function written in Python, which does not hand itself to us.

    The calls inside it then reach our kernels one by one.
    """
    checks = [name for name in function.__globals__ if name.startswith("has_torch_function")]
    scope = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    twin = types.FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
