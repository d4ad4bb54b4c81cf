"""Symbolic sizes: traced code computes with them, and all that it asks of them becomes a guard."""

import contextvars
import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy
import torch

from remotetensor._torch import symbolic
from remotetensor.dispatch.call_info import Function, name_of
from remotetensor.graph.ir.values import substitute
from remotetensor.graph.state import code_names
from remotetensor.graph.state.observer import opaque_code

_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_ON_INTEGERS: Any = (
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod),
    *(torch.sym_max, torch.sym_min, *_COMPARISONS),
)
_ON_REALS = (operator.add, operator.mul, operator.truediv)
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_MAX_POWER = 4


class Size(torch.SymInt):
    """Passes for an int. Whatever cannot stay symbolic holds the graph to the example's value."""

    __class__ = int  # type: ignore[assignment]


class Real(torch.SymFloat):
    """Passes for a positive float that was computed from sizes, such as `n ** -0.5`.

    The graph repeats the very same arithmetic. To ask anything of one fixes those sizes.
    """

    __class__ = float  # type: ignore[assignment]

    def __init__(self, function: Callable[[Any, Any], float], *operands: Any) -> None:
        self.function, self.operands = function, operands


Size.__name__ = Size.__qualname__ = "int"  # Code may go by `type(n).__name__`.
Real.__name__ = Real.__qualname__ = "float"

NUMBERS: Any = (Size, Real)
INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)

# The shape that they give does not depend on a float's value.
_TAKING_REALS = {
    *(x + name for name in ("add", "sub", "mul", "div", "truediv") for x in ("", "r", "i")),
    *("addmm", "baddbmm", "scaled_dot_product_attention"),
}


on_range = contextvars.ContextVar[Callable[[Size], None]]("on_range")
"""Is told of a size that traced code is about to give to `range`."""


def _unobserved(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        hook = sys.getprofile()
        sys.setprofile(None)
        try:
            return method(*args, **kwargs)
        finally:
            sys.setprofile(hook)

    return call


opaque_code.add(_unobserved(int).__code__)


def accepted_by(function: Function, arguments: Any) -> Any:
    """With plain numbers for the symbolic ones that it could not take."""
    if function is torch.Tensor.new:  # It tells a size from data by the class.
        return substitute(arguments, concrete, NUMBERS)
    return (
        arguments if name_of(function) in _TAKING_REALS else substitute(arguments, concrete, Real)
    )


def for_fakes(function: Function, args: Any, kwargs: Any) -> Any:
    if function in INDEXING:
        args = (args[0], _with_fewer_guards(args[1], args[0].tensor), *args[2:])
    return substitute((args, kwargs), for_torch, NUMBERS)


def _with_fewer_guards(index: Any, fake: torch.Tensor) -> Any:
    """An index that gives the same shape.

    Torch would fix the value of a position. It would also tell `x[-n:]` of `n` rows from that of
    fewer, and so spend a graph on the one step in which a window fills.
    """
    given = index if type(index) is tuple else (index,)
    items = list(map(_example, given))
    dims = [at for at, x in enumerate(items) if type(x) in (int, slice)]
    is_basic = all(type(x) in (int, slice, type(None), type(...)) for x in items)
    gap = next((at for at, x in enumerate(items) if x is ...), len(items))
    for dim, at in enumerate(dims if is_basic and len(dims) <= fake.dim() else ()):
        item, size = items[at], fake.size(dim if at < gap else dim - len(dims))
        if type(size) is int or not symbolic.has_example(size):
            continue
        example = symbolic.size_and_example(size)[1]
        if type(given[at]) is Size and -example <= item < example:
            items[at] = 0  # The graph checks its bounds.
        elif type(item) is slice and type(item.start) is int and item.start < 0:
            items[at] = slice(None, item.stop, item.step) if size <= -item.start else item
    return tuple(items) if type(index) is tuple else items[0]


def for_torch(value: Any) -> Any:
    if type(value) is Real:
        return _example(value)
    return torch.SymInt(value.node) if type(value) is Size else value


def _example(value: Any) -> Any:
    if type(value) is Real:
        return value.function(*map(_example, value.operands))
    return symbolic.size_and_example(for_torch(value))[1] if type(value) is Size else value


def concrete(value: Any) -> Any:
    if type(value) is Real:
        return value.function(*map(concrete, value.operands))
    return int(for_torch(value)) if type(value) is Size else value


def for_python(value: Any) -> Any:
    """For a result on fake tensors."""
    if isinstance(value, torch.SymInt):
        size, _ = symbolic.size_and_example(value)
        return size if isinstance(size, int) else Size(value.node)
    if isinstance(value, torch.SymBool | torch.SymFloat):
        return bool(value) if isinstance(value, torch.SymBool) else float(value)
    if type(value) in (torch.Size, tuple):
        return type(value)(map(for_python, value))
    return value


def _are_integers(*values: Any) -> bool:
    return all(type(x) in (int, Size) for x in values)


def _is_positive(value: Any) -> bool:
    """Arithmetic on these neither raises nor gives a complex number, at any size."""
    return type(value) is Real or (type(value) in (int, float, Size) and 0 < value < 2**32)


def _compute(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    if function in _ON_INTEGERS and _are_integers(a, b):
        if function in (operator.floordiv, operator.mod) and b == 0:
            raise ZeroDivisionError("integer division or modulo by zero")
        if function in (operator.floordiv, operator.mod) and b < 0:
            # Torch simplifies as if each divisor were positive.
            result = _compute(function, -a, -concrete(b))
            return result if function is operator.floordiv else -result
        if function is operator.floordiv and type(a) is type(b) is Size:
            b = concrete(b) if symbolic.may_merge_wrongly(a, b) else b
        return for_python(function(for_torch(a), for_torch(b)))
    if function is operator.pow and type(b) in (int, float) and 0 < abs(b) <= _MAX_POWER:
        if _are_integers(a, b) and b > 0:
            return math.prod([a] * b)
        if _is_positive(a):
            return Real(function, a, b)
    if function in _ON_REALS and _is_positive(a) and _is_positive(b):
        return Real(function, a, b)
    return function(concrete(a), concrete(b))


def _binary(function: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    def method(number: Any, other: Any) -> Any:
        if isinstance(other, torch.Tensor | list | tuple | str | None):
            return NotImplemented
        return _compute(function, *((other, number) if is_reflected else (number, other)))

    return method


def _rounded(real: Real, up: bool) -> Any:
    """A quotient of such small integers never rounds to a whole number unless it is one."""
    a, b = real.operands
    if real.function is operator.truediv and _are_integers(a, b):
        return (a + b - 1) // b if up else a // b
    return (math.ceil if up else math.floor)(concrete(real))


def _index(size: Size) -> int:
    caller = sys._getframe(2)
    notify = on_range.get(None) if "range" in caller.f_code.co_names else None
    if notify and caller.f_lineno in code_names.lines_naming(caller.f_code, {"range"}):
        notify(size)
    return int(concrete(size))


def _on_the_example(name: str) -> Callable[..., Any]:
    def method(number: Any, *others: Any, **options: Any) -> Any:
        return getattr(concrete(number), name)(*map(concrete, others), **options)

    return method


def _as_array(number: Any, dtype: Any = None, copy: Any = None) -> Any:
    return numpy.array(concrete(number), dtype)


def _in_ufunc(_: Any, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
    return getattr(ufunc, method)(*map(concrete, operands), **options)


def _define(cls: type, plain: type, own: dict[str, Callable[..., Any]]) -> None:
    """Gives it a plain number's methods. Most are those of the example, and so fix it."""
    names = {x for x in dir(plain) if inspect.ismethoddescriptor(vars(plain).get(x))}
    names = (names | {"__str__", "__reduce_ex__"}) - {"__getattribute__"}
    methods = {name: _on_the_example(name) for name in names}
    for function in (*_ON_INTEGERS, operator.truediv, operator.pow):
        name = function.__name__
        methods[f"__{name}__"] = _binary(function)
        methods[f"__r{name}__"] = _binary(function, is_reflected=True)
    itself = {name: lambda x, *_: x for name in ("__pos__", "__copy__", "__deepcopy__")}
    # NumPy would take it for an object, and lose the other operand's dtype.
    for_numpy: dict[str, Any] = {"__array__": _as_array, "__array_ufunc__": _in_ufunc}
    for name, method in (methods | itself | for_numpy | own).items():
        setattr(cls, name, _unobserved(method))
    for name in ("real", "imag", "numerator", "denominator"):
        if hasattr(plain, name):
            setattr(cls, name, property(_unobserved(lambda x, n=name: getattr(concrete(x), n))))


_define(
    Size,
    int,
    {
        **{f"__{name}__": lambda size: size for name in ("floor", "ceil", "trunc")},
        **{f"__{x}__": _binary(getattr(operator, f"__{x}__")) for x in _BITWISE},
        **{f"__r{x}__": _binary(getattr(operator, f"__{x}__"), True) for x in _BITWISE},
        "__index__": _index,
        "__bool__": lambda size: size != 0,
        "__neg__": lambda size: 0 - size,
        "__abs__": lambda size: size if size >= 0 else 0 - size,
        "__divmod__": lambda size, other: (size // other, size % other),
        "__rdivmod__": lambda size, other: (other // size, other % size),
        "__sym_float__": float,
    },
)
_define(
    Real,
    float,
    {
        "__ceil__": functools.partial(_rounded, up=True),
        "__floor__": functools.partial(_rounded, up=False),
        "__trunc__": functools.partial(_rounded, up=False),
        "__sym_int__": functools.partial(_rounded, up=False),
        "__sym_float__": lambda real: real,
    },
)
