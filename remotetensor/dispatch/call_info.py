"""The one description of a call: its tensors, what it writes and aliases, and where it runs."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor import backend
from remotetensor._torch.tensors import PURE_PRIVATE_FUNCTIONS, nn_builtins, schema_arguments
from remotetensor.core import storage

Function = Callable[..., Any]
_T = TypeVar("_T")

NAMESPACES = (torch, Tensor, F, nn_builtins, torch.linalg, torch.special)

_AUGMENTED = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_IN_PLACE_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _AUGMENTED.split())}

SEQUENCES = (list, tuple)
LEAVES = {int, float, bool, str, type(None), torch.dtype}
"""The commonest types among arguments that hold no others."""

_STATISTICS = ("running_mean", "running_var")

# Writes that neither a name nor a schema declares: the parameters written, and the one that
# switches that on, if there is one.
_UNDECLARED_WRITES: dict[str, tuple[tuple[str, ...], str | None]] = {
    "batch_norm": (_STATISTICS, "training"),
    "native_batch_norm": (_STATISTICS, "training"),
    "cudnn_batch_norm": (_STATISTICS, "training"),
    "miopen_batch_norm": (_STATISTICS, "training"),
    "batch_norm_impl_index": (_STATISTICS, "training"),
    "native_batch_norm_legit": (_STATISTICS, "training"),
    "batch_norm_with_update": (_STATISTICS, None),
    "batch_norm_update_stats": (_STATISTICS, None),
    "batch_norm_gather_stats": (_STATISTICS, None),
    "batch_norm_gather_stats_with_counts": (_STATISTICS, None),
    "instance_norm": (_STATISTICS, "use_input_stats"),
    "embedding": (("weight",), "max_norm"),
    "embedding_bag": (("weight",), "max_norm"),
    "fused_moving_avg_obs_fake_quant": (
        ("running_min", "running_max", "scale", "zero_point"),
        None,
    ),
    "rrelu_with_noise": (("noise",), None),
}

_ADDRESSING = {
    *("as_strided", "as_strided_copy", "as_strided_scatter"),
    *("reshape_alias", "reshape_alias_copy"),
}


class CallInfo(Generic[_T]):
    """A call of a torch function, of an ATen operator or of any other function.

    In a graph, `kind` is the class that stands for tensors, and nothing is asked about devices.
    """

    def __init__(
        self,
        function: Function,
        args: Any,
        kwargs: dict[str, Any] | None,
        kind: type[_T] = Tensor,  # type: ignore[assignment]
    ) -> None:
        self.function, self.args, self.kwargs, self._kind = function, args, kwargs or {}, kind
        self.operands: list[_T] = instances_in((*args, *self.kwargs.values()), kind)
        """Its tensors, in order, wherever they are nested."""
        self._full_name = _full_name(function)
        self.name = self._full_name.strip("_")

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @property
    def is_operator(self) -> bool:
        """Whether it is one overload in `torch.ops`, and so has a schema."""
        return hasattr(self.function, "overloadpacket")

    @property
    def is_known(self) -> bool:
        """Whether `written` is all that it writes: torch's conventions do not bind other code."""
        return self.is_operator or self.function is getattr or id(self.function) in _public()

    @property
    def is_in_place(self) -> bool:
        """Whether it writes to its first argument, by torch's conventions for names."""
        name = self._full_name
        underscored = name.endswith("_") and not name.endswith("__")
        return underscored or name in _IN_PLACE_OPERATORS or bool(self.kwargs.get("inplace"))

    @property
    def written(self) -> list[_T]:
        """The operands that it is known to write to."""
        first = self.args[:1] or self.operands[:1]
        targets = [self.kwargs.get("out")]
        if self.is_operator:
            declared = schema_arguments(self.function)
            targets += [self.argument(name) for name, is_written in declared.items() if is_written]
        if self.is_in_place and (self.is_collective or not self.is_operator):
            targets.append(first)
        if undeclared := _UNDECLARED_WRITES.get(self.name):
            names, switch = undeclared
            setting = self.argument(switch) if switch else True
            if setting is not None and setting is not False:
                targets += map(self.argument, names)
        return list({id(x): x for x in instances_in(targets, self._kind)}.values())

    @property
    def may_write(self) -> list[_T]:
        return self.written if self.is_known else self.operands

    @property
    def is_collective(self) -> bool:
        """Such an operator's schema does not say that it writes, and it ends after it returns."""
        return getattr(self.function, "namespace", None) == "c10d"

    @property
    def viewed(self) -> _T | None:
        """The operand that an operator's results are views of, by its schema."""
        return self.operands[0] if getattr(self.function, "is_view", False) else None

    @property
    def addresses_storage(self) -> bool:
        """Whether it reads an operand's storage by offsets and strides, and not its elements."""
        return self.name in _ADDRESSING

    def fresh(self, result: Any) -> list[Tensor]:
        """The tensors of a result that have memory of their own, and alias no operand."""
        tensors = [x for x in tensors_in(result) if storage.has_storage(x)]
        if not tensors:
            return []
        shared = {x.untyped_storage() for x in tensors_in(self.operands) if storage.has_storage(x)}
        return [x for x in tensors if x.untyped_storage() not in shared]

    def argument(self, name: str) -> Any:
        """The value of a parameter, by position, by keyword or by default."""
        parameters = _parameters(self.function)
        if name not in parameters:
            return None
        position = list(parameters).index(name)
        if position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name, parameters[name])

    @property
    def device_argument(self) -> Any:
        """The device that it names for its result, as the caller wrote it."""
        args = self.args
        if self.function is Tensor.to and len(args) > 1 and isinstance(args[1], backend.DeviceName):
            return args[1]
        return self.kwargs.get("device")

    @property
    def devices(self) -> list[backend.Device]:
        """Those of its operands, besides the host. It runs on the first, if there is one."""
        return backend.devices_among(self.operands)


def _full_name(function: Function) -> str:
    return str(getattr(getattr(function, "overloadpacket", function), "__name__", function))


def name_of(function: Function) -> str:
    """The operation's name: `add` for `Tensor.add_`, `Tensor.__add__` and `aten.add.Tensor` too."""
    return _full_name(function).strip("_")


def instances_in(values: Iterable[Any], kind: type[_T]) -> list[_T]:
    found: list[_T] = []
    for value in values:
        if isinstance(value, kind):
            found.append(value)
        elif type(value) in LEAVES:
            continue
        elif isinstance(value, SEQUENCES):
            found += instances_in(value, kind)
        elif isinstance(value, dict):
            found += instances_in(value.values(), kind)
        elif isinstance(value, slice) and kind is not Tensor:  # Torch reads bounds as numbers.
            found += instances_in((value.start, value.stop, value.step), kind)
    return found


def tensors_in(*values: Any) -> list[Tensor]:
    return instances_in(values, Tensor)


@functools.cache
def _public() -> dict[int, Any]:
    """By id, the public functions of torch, and Python's own on numbers."""
    homes = (*NAMESPACES, torch.fft, operator, math)
    members = (
        getattr(home, name) if home is Tensor else vars(home).get(name)
        for home in homes
        for name in dir(home)
        if not name.startswith("_") or name.endswith("__")
    )
    return {id(x): x for x in (*members, *PURE_PRIVATE_FUNCTIONS) if callable(x)}


@functools.cache
def _parameters(function: Function) -> dict[str, Any]:
    """In order, with their defaults. A builtin has those of the operator of its name."""
    if inspect.isfunction(function):
        parameters = inspect.signature(function).parameters.values()
        return {x.name: None if x.default is x.empty else x.default for x in parameters}
    overload: Any = function
    if not hasattr(function, "overloadpacket"):
        overload = getattr(getattr(torch.ops.aten, _full_name(function), None), "default", None)
    return dict.fromkeys(schema_arguments(overload) if overload else ())
