"""Gives a trace's inputs their symbols, and turns those into the graph's nodes and its guard."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from remotetensor._torch import symbolic
from remotetensor.graph.frontends.sizes import NUMBERS, Real, Size, concrete, for_torch
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.values import TensorInfo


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
