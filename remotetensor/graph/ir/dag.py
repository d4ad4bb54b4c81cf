"""A graph as the passes see it: calls of torch functions, in the order in which they run."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from remotetensor.dispatch.call_info import Function
from remotetensor.graph.ir import binding, effects
from remotetensor.graph.ir.info import Info, TensorInfo
from remotetensor.graph.ir.values import Value, substitute, values_in


class Node(Value):
    """A call and its result. One without a function is a source: an input or a constant."""

    def __init__(self, info: Info, name: str = "") -> None:
        self.info = info
        self.name = name
        self.function: Function | None = None
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}
        self.operands: list[Node] = []
        self.users: dict[Node, None] = {}
        self.call: binding.Call | None = None
        """The row of the op table that the arguments match, if any."""
        self.effect = effects.Effect.NONE
        self.epoch = 0
        """How many writes precede it. Work may move only among nodes of one epoch."""
        self.shares_memory = False
        """Whether, when torch ran it, the result lay in an operand's memory."""
        self.inherits_layout = False
        """Whether its strides cannot be predicted, and so must follow from its operands'."""
        self.gradients: bool | None = None
        """Whether the recorded code had turned gradients on or off. None if it had done neither."""
        self.for_gradients = False
        """Whether only autograd needs it, as it needs a hook or a custom Function's `apply`."""
        self.stands_for: Node | None = None
        """For a result of such an `apply`: the same value, from the calls that `forward` made."""
        self.in_function = False
        """Whether it is one of those calls."""
        self.is_on_cpu = False
        """Whether the code has put it there, though the graph's device is another."""
        self.fuses: tuple[str, ...] = ()
        """The operations that it stands for, if a pass has made it of several."""
        self.value: torch.Tensor | None = None
        """A constant's tensor, or an example of an input that is a weight."""
        self.wrapper: Node | None = None
        """For a source that is the `packed` attribute of another."""
        self.fixed = False
        """Whether it is the same in every call, and so can be computed once."""

    @property
    def tensor(self) -> TensorInfo:
        assert isinstance(self.info, TensorInfo)
        return self.info

    @property
    def op(self) -> str | None:
        """The name of the native operation that runs it. None if torch does."""
        return self.call.op if self.call and not self.call.refusal else None

    def __getitem__(self, parameter: str) -> Any:
        """An argument, by the name that the op table gives it."""
        assert self.call
        return self.call.arguments[parameter]

    def become(self, function: Function, *args: Any, **kwargs: Any) -> None:
        """Computes the same value in another way."""
        before = self.operands
        self.function, self.args, self.kwargs = function, args, kwargs
        self.operands = values_in((args, kwargs))
        self.call = binding.bind(self)
        self.effect = effects.classify(self)
        for operand in self.operands:
            operand.users[self] = None
        self._let_go([operand for operand in before if operand not in self.operands])

    def replace_operand(self, old: "Node", new: "Node") -> None:
        assert self.function
        args, kwargs = substitute((self.args, self.kwargs), lambda x: new if x is old else x)
        self.become(self.function, *args, **kwargs)

    def replace_by(self, other: "Node") -> None:
        for user in list(self.users):
            if user is not other:
                user.replace_operand(self, other)

    def feeds_only(self, user: "Node") -> bool:
        """Whether its work can be done inside `user` instead."""
        return list(self.users) == [user] and self.epoch == user.epoch

    @property
    def is_dead(self) -> bool:
        return not self.users and self.effect is effects.Effect.NONE

    def retire(self) -> None:
        operands, self.operands = self.operands, []
        self._let_go(operands)

    def _let_go(self, operands: list["Node"]) -> None:
        pending = [(self, operand) for operand in operands]
        while pending:
            user, operand = pending.pop()
            del operand.users[user]
            if operand.is_dead:
                pending += [(operand, further) for further in operand.operands]
                operand.operands = []


def _output(*values: Any) -> tuple[Any, ...]:
    return values


class Dag:
    def __init__(self) -> None:
        self.inputs: list[Node] = []
        self.constants: list[Node] = []
        self.nodes: list[Node] = []
        self.output = Node(None)
        """Its arguments are the graph's results."""
        self.unsupported: str | None = None
        """Why the graph can run only call by call."""
        self.can_be_interpreted = True
        """False if the calls ran in a mode that they do not record, such as autocast."""
        self._epoch = 0

    def add_input(self, info: Info, name: str) -> Node:
        self.inputs.append(Node(info, name))
        return self.inputs[-1]

    def add_constant(self, info: Info, value: torch.Tensor | None, name: str = "") -> Node:
        self.constants.append(node := Node(info, name))
        node.value = value
        return node

    def add(self, info: Info, function: Function, /, *args: Any, **kwargs: Any) -> Node:
        """Appends a call. During a walk, it goes just before the node being visited."""
        node = Node(info)
        node.become(function, *args, **kwargs)
        node.fixed = bool(node.operands) and all(operand.fixed for operand in node.operands)
        self._append(node)
        return node

    def interpose(self, source: Node, function: Function, /, *args: Any) -> None:
        """All that reads an input or a constant reads `function(source, *args)` instead."""
        node = self.add(source.info, function, source, *args)
        self.nodes.insert(0, self.nodes.pop())
        source.replace_by(node)

    def set_outputs(self, *values: Any) -> None:
        self.output.become(_output, *values)

    def walk(self) -> Iterator[Node]:
        """Visits the live calls in order, to rewrite them, and then drops the dead ones."""
        pending, self.nodes, self._epoch = self.nodes, [], 0
        for node in pending:
            if not node.is_dead:
                node.epoch = self._epoch
                yield node
            self._append(node)
        self.drop_dead()

    def drop_dead(self) -> None:
        for node in reversed(self.nodes):
            if node.is_dead:
                node.retire()
        self.nodes = [node for node in self.nodes if not node.is_dead]

    def copy(
        self, outputs: tuple[Any, ...], only_fixed: bool = False, for_gradients: bool = False
    ) -> "Dag":
        """What computes these values, and every call that has an effect.

        With `for_gradients` a custom Function is called, and otherwise what its `forward` called.
        """
        twin, twins = Dag(), dict[Node, Node]()
        for node in (*self.inputs, *self.constants, *self.nodes):
            if only_fixed and not node.fixed:
                continue
            if node.for_gradients and not for_gradients:
                if node.stands_for:
                    twins[node] = twins[node.stands_for]
                continue
            new = twins[node] = copy.copy(node)
            new.users, new.operands = {}, []
            if node.function:
                args, kwargs = substitute((node.args, node.kwargs), twins.__getitem__)
                new.become(node.function, *args, **kwargs)
                if node.in_function and for_gradients:
                    new.effect = effects.Effect.NONE  # `apply` has that effect.
                twin._append(new)
        twin.inputs = [twins[node] for node in self.inputs if node in twins]
        twin.set_outputs(*substitute(outputs, twins.__getitem__))
        twin.drop_dead()
        twin.constants = [
            twins[node] for node in self.constants if node in twins and twins[node].users
        ]
        twin.unsupported, twin.can_be_interpreted = self.unsupported, self.can_be_interpreted
        return twin

    def _append(self, node: Node) -> None:
        node.epoch = self._epoch
        self.nodes.append(node)
        self._epoch += node.effect is effects.Effect.WRITES
