"""Symbolic sizes: traced code computes with them, and all that it asks of them becomes a guard."""

import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from remotetensor._torch import symbolic
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.values import TensorInfo
from remotetensor.graph.state.observer import opaque_code


class Size(torch.SymInt):
    """Passes for an int. Whatever cannot stay symbolic holds the graph to the example's value."""

    __class__ = int  # type: ignore[assignment]

    def __deepcopy__(self, memo: object) -> "Size":
        return self


def _unobserved(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        hook = sys.getprofile()
        sys.setprofile(None)
        try:
            return method(*args, **kwargs)
        finally:
            sys.setprofile(hook)

    return call


opaque_code.update((_unobserved(int).__code__, Size.__deepcopy__.__code__))


def for_torch(value: Any) -> Any:
    return torch.SymInt(value.node) if type(value) is Size else value


def concrete(value: Any) -> Any:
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


def _on_the_example(name: str) -> Callable[..., Any]:
    def method(size: Size, *others: Any, **options: Any) -> Any:
        return getattr(concrete(size), name)(*map(concrete, others), **options)

    return method


def _binary(function: Callable[[Any, Any], Any], is_symbolic: bool, is_reflected: bool) -> Any:
    def method(size: Size, other: Any) -> Any:
        if isinstance(other, torch.Tensor | list | tuple | str | None):
            return NotImplemented
        convert = for_torch if is_symbolic and type(other) in (int, Size) else concrete
        operands = (other, size) if is_reflected else (size, other)
        return for_python(function(*map(convert, operands)))

    return method


def _methods() -> dict[str, Callable[..., Any]]:
    asked = "int index float hash repr str format reduce_ex round invert divmod rdivmod".split()  # noqa: SIM905
    names = [*(f"__{name}__" for name in asked), "bit_length", "as_integer_ratio", "to_bytes"]
    methods = {name: _on_the_example(name) for name in names}
    for name in (
        "add",
        "sub",
        "mul",
        "floordiv",
        "mod",
        "truediv",
        "pow",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
    ):
        is_symbolic = name in ("add", "sub", "mul", "floordiv", "mod")
        function = getattr(operator, f"__{name}__")
        methods[f"__{name}__"] = _binary(function, is_symbolic, False)
        methods[f"__r{name}__"] = _binary(function, is_symbolic, True)
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        methods[f"__{name}__"] = _binary(getattr(operator, name), True, False)
    return methods | {
        **{f"__{name}__": lambda size: size for name in ("pos", "floor", "ceil", "trunc")},
        "__bool__": lambda size: size != 0,
        "__neg__": lambda size: 0 - size,
        "__abs__": lambda size: size if size >= 0 else 0 - size,
        "__divmod__": lambda size, other: (size // other, size % other),
        "__sym_max__": _binary(torch.sym_max, True, False),
        "__sym_min__": _binary(torch.sym_min, True, False),
        "__sym_float__": float,
    }


for _name, _method in _methods().items():
    setattr(Size, _name, _unobserved(_method))


class Symbols:
    """Those of one trace."""

    def __init__(self, dag: Dag, environment: Any) -> None:
        self._dag, self._environment = dag, environment
        self._by_history: dict[tuple[int, ...], Any] = {}
        self._sources: dict[Any, tuple[Node, int]] = {}
        self._nodes: dict[Any, Node | None] = {}
        self._numbers: list[Any] = []

    def layout(self, histories: Sequence[tuple[int, ...]]) -> tuple[list[Any], list[Any]]:
        """An input's sizes and strides, from the values that each has had, the latest last.

        Those that have always been equal share a symbol. Like torch, it keeps 0 and 1 as they are.
        """
        rank = len(histories) // 2
        shape = [self._symbol(history) for history in histories[:rank]]
        strides: list[Any] = [0] * rank
        spans: dict[int, Any] = {}
        for dim in sorted(
            range(rank), key=lambda d: (histories[rank + d][-1], histories[d][-1] != 1)
        ):
            size, stride = histories[dim][-1], histories[rank + dim][-1]
            strides[dim] = spans[stride] if stride in spans else self._symbol(histories[rank + dim])
            spans.setdefault(size * stride, shape[dim] * strides[dim])
        self._numbers += (*shape, *strides)
        return shape, strides

    def _symbol(self, history: tuple[int, ...]) -> Any:
        if history[-1] > 1 and history not in self._by_history:
            name = f"size{len(self._by_history)}"
            self._by_history[history] = symbolic.new_size(self._environment, name, history[-1])
        return self._by_history.get(history, history[-1])

    def add_input(self, node: Node) -> None:
        for dim, size in enumerate(node.tensor.shape):
            self._sources.setdefault(size, (node, dim))

    def node_for(self, size: Size) -> Any:
        """It is computed from the inputs' sizes alone, so that it keeps no tensor from fusing."""
        node = self._node_for(symbolic.size_and_example(for_torch(size))[0])
        return concrete(size) if node is None else node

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

    def finish(self) -> Callable[[list[int]], bool]:
        """Whether inputs of these sizes and strides would have taken the same path."""
        settle = functools.cache(functools.partial(symbolic.settled, self._environment))
        for node in (*self._dag.inputs, *self._dag.nodes):
            node.info = _settled(node.info, settle)
        return symbolic.guard_on(self._environment, self._numbers)


def _settled(info: Any, settle: Callable[[Any], Any]) -> Any:
    """A size that later proved to be a number, or another size, is described as that."""
    if isinstance(info, tuple):
        return tuple(_settled(item, settle) for item in info)
    if not isinstance(info, TensorInfo):
        return info
    return dataclasses.replace(info, shape=tuple(map(settle, info.shape)))
