"""Symbolic sizes: traced code computes with them, and all that it asks of them becomes a guard."""

import contextvars
import dataclasses
import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy
import torch

from remotetensor._torch import symbolic
from remotetensor.dispatch.call_info import Function, name_of
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.values import TensorInfo, substitute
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


class Symbols:
    """Those of one trace."""

    def __init__(self, dag: Dag, environment: Any) -> None:
        self._dag, self._environment = dag, environment
        self._by_history: dict[Hashable, Any] = {}
        self._unsteady: list[Any] = []
        self._integers: dict[tuple[int, ...], Size] = {}
        self._shared: dict[Any, Size] = {}
        self._sources: dict[Any, tuple[Node, int]] = {}
        self._nodes: dict[Any, Node | None] = {}
        self._numbers: list[Any] = []

    def layout(self, histories: Sequence[tuple[int, ...]]) -> tuple[list[Any], list[Any]]:
        """An input's sizes and strides, from the values that each has had, the latest last.

        Those that have varied alike share a symbol. Those that have not varied may be equal by
        chance, and share one only in tensors of one shape. As in torch, 0 and 1 stay as they are.
        """
        rank = len(histories) // 2
        shape = [self._symbol(histories, dim) for dim in range(rank)]
        strides: list[Any] = [0] * rank
        spans: dict[int, Any] = {}
        for dim in sorted(
            range(rank), key=lambda d: (histories[rank + d][-1], histories[d][-1] != 1)
        ):
            size, stride = histories[dim][-1], histories[rank + dim][-1]
            strides[dim] = spans[stride] if stride in spans else self._symbol(histories, rank + dim)
            spans.setdefault(size * stride, shape[dim] * strides[dim])
        self._numbers += (*shape, *strides)
        return shape, strides

    def _symbol(self, histories: Sequence[tuple[int, ...]], at: int) -> Any:
        history, shape = histories[at], histories[: len(histories) // 2]
        key = history if len(set(history)) > 1 else (history, at, *shape)
        if history[-1] > 1 and key not in self._by_history:
            name = f"size{len(self._by_history)}"
            self._by_history[key] = symbolic.new_size(self._environment, name, history[-1])
            if len(history) == 1 or len(set(history)) > 1:
                self._unsteady.append(self._by_history[key])
        return self._by_history.get(key, history[-1])

    def integer(self, history: tuple[int, ...]) -> tuple[Size, bool]:
        """For an int of Python's, which may be any. With whether it is a new input of the graph.

        It shares the symbol of a size, or of another int, that it has always been equal to.
        """
        if history in self._integers:
            return self._integers[history], False
        name = f"n{len(self._integers)}"
        symbol = self._by_history.get(history)
        node = self._dag.add_input(int, name)
        if symbol is None:
            symbol = symbolic.new_integer(self._environment, name, history[-1])
        self._nodes[symbolic.key_of(symbol)] = node
        self._integers[history] = Size(symbol.node)
        return self._integers[history], True

    def may_differ(self, size: Size) -> bool:
        """Whether it depends on one that has not been seen to stay the same."""
        symbols = getattr(symbolic.key_of(for_torch(size)), "free_symbols", ())
        return any(symbolic.key_of(x) in symbols for x in self._unsteady)

    def shared(self, values: Sequence[Any]) -> list[Any]:
        """With one object for equal sizes, so that the graph gives every layer's count once."""
        return [
            self._shared.setdefault(symbolic.key_of(for_torch(x)), x)
            if type(x) is Size and not any(x is given for given in self._integers.values())
            else x
            for x in values
        ]

    def add_input(self, node: Node) -> None:
        for dim, size in enumerate(node.tensor.shape):
            self._sources.setdefault(size, (node, dim))

    def node_for(self, number: Any) -> Any:
        """It is computed from the inputs' sizes alone, so that it keeps no tensor from fusing."""
        if type(number) is Real:
            operands = [self.node_for(x) if type(x) in NUMBERS else x for x in number.operands]
            if not any(isinstance(x, Node) for x in operands):
                return number.function(*operands)
            return self._dag.add(float, number.function, *operands)
        node = self._node_for(symbolic.size_and_example(for_torch(number))[0])
        return concrete(number) if node is None else node

    def _node_for(self, expression: Any) -> Any:
        if isinstance(expression, int):
            return expression
        if expression not in self._nodes:
            self._nodes[expression] = self._computed(expression)
        return self._nodes[expression]

    def _computed(self, expression: Any) -> Node | None:
        if expression in self._sources:
            return self._dag.add(int, torch.Tensor.size, *self._sources[expression])
        function, terms = symbolic.parts_of(expression)
        operands = list(map(self._node_for, terms))
        if function is None or any(operand is None for operand in operands):
            return None
        node: Node = functools.reduce(functools.partial(self._dag.add, int, function), operands)
        return node

    def finish(self, sizes: list[int]) -> Callable[[list[int]], bool]:
        """Whether inputs of other sizes and strides, and other ints, would take the same path.

        `sizes` are the example's, as `input_layouts` lists them.
        """
        if not (self._numbers or self._integers):
            return sizes.__eq__
        settle = functools.cache(functools.partial(symbolic.settled, self._environment))
        given = (node for node in self._dag.inputs if node.info is int)
        for node, size in zip(given, self._integers.values(), strict=True):
            if type(value := settle(symbolic.key_of(for_torch(size)))) is int:
                _replace_by_number(node, value)
        for node in (*self._dag.inputs, *self._dag.nodes):
            node.info = _settled(node.info, settle)
        integers = map(for_torch, self._integers.values())
        return symbolic.guard_on(self._environment, [*(self._numbers or sizes), *integers])


def _replace_by_number(node: Node, value: int) -> None:
    """Passes know what a dimension or an exponent means only if it is a number."""
    for user in list(node.users):
        user.rebind(lambda x: value if x is node else x)  # type: ignore[arg-type, return-value]


def _settled(info: Any, settle: Callable[[Any], Any]) -> Any:
    """A size that later proved to be a number, or another size, is described as that."""
    if isinstance(info, tuple):
        return tuple(_settled(item, settle) for item in info)
    if not isinstance(info, TensorInfo):
        return info
    return dataclasses.replace(info, shape=tuple(map(settle, info.shape)))
