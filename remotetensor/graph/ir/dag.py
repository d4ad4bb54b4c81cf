"""A graph as the passes see it: calls of torch functions, in the order in which they run."""

import copy
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch

from remotetensor.dispatch import overrides
from remotetensor.dispatch.call_info import CallInfo, Function
from remotetensor.graph.ir.binding import IMPLEMENTED, UNMATCHED, bind
from remotetensor.graph.ir.effects import Effect, effect_of
from remotetensor.graph.ir.values import Info, Size, TensorInfo, Value, substitute
from remotetensor.profiler.module_stack import NOWHERE


class GraphError(RuntimeError):
    """Something was done to a symbolic tensor that a graph cannot express."""


def _as_given(*values: Any) -> tuple[Any, ...]:
    return values


class Node(Value):
    """A call and its result, or a source: an input or a constant."""

    def __init__(self, info: Info, name: str = "") -> None:
        self.info, self.name = info, name
        self.call = CallInfo(_as_given, (), None, Node)
        self.operands: list[Node] = []
        self.users: dict[Node, None] = {}
        self.binding, self.effect, self.written = UNMATCHED, Effect.NONE, list[Node]()
        self.recorded: Function | None = None
        """What the user's code called. `rt.implements` applies to that, and to no pass's calls."""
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
        self.is_on_host = False
        """Whether the code has put it there, though the graph's device is another."""
        self.left_to_torch: str | None = None
        """Why neither a pass nor a kernel may take it, if only the graph's device shows that."""
        self.fuses: tuple[str, ...] = ()
        """The operations that it stands for, if a pass has made it of several."""
        self.origin = NOWHERE
        """The modules and the line that a profile puts it down to."""
        self.value: torch.Tensor | None = None
        """A constant's tensor, or an example of an input that is a weight."""
        self.wrapper: Node | None = None
        """For a source that is the attribute `part` of another."""
        self.part = ""
        self.is_constant = False
        """Whether it has the same values in every call. A weight has only if it is frozen."""

    def __copy__(self) -> "Node":
        new = Node.__new__(Node)
        new.__dict__ = vars(self).copy()
        return new

    @property
    def tensor(self) -> TensorInfo:
        assert isinstance(self.info, TensorInfo)
        return self.info

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.tensor.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    @property
    def rank(self) -> int:
        return self.tensor.rank

    @property
    def is_source(self) -> bool:
        return self.call.function is _as_given

    @property
    def op(self) -> str | None:
        """The name of the native operation that runs it. None if torch does."""
        return None if self.binding.fallback_reason else self.binding.op

    def __getitem__(self, parameter: str) -> Any:
        """An argument, by the name that the op table gives it."""
        return self.binding.arguments[parameter]

    def get(self, parameter: str, default: Any = None) -> Any:
        """Likewise, for a parameter that only some overloads have."""
        return self.binding.arguments.get(parameter, default)

    def arguments_with(self, convert: Callable[["Node"], Any]) -> Any:
        """Its `args` and `kwargs`, with each operand converted."""
        return substitute((self.call.args, self.call.kwargs), convert)

    def run(self, value_of: Callable[["Node"], Any]) -> Any:
        args, kwargs = self.arguments_with(value_of)
        return self.call.function(*args, **kwargs)

    def become(self, function: Function, *args: Any, **kwargs: Any) -> None:
        """Computes the same value in another way."""
        before, self.call = self.operands, CallInfo(function, args, kwargs, Node)
        self.operands = list(dict.fromkeys(self.call.operands))
        if self.recorded in overrides.implemented:
            self.binding = IMPLEMENTED
        else:
            self.binding = bind(self.call, self.left_to_torch)
        self.effect, self.written = effect_of(self.call, self.binding, self.info)
        for operand in self.operands:
            operand.users[self] = None
        self.let_go([operand for operand in before if operand not in self.operands])

    def rebind(self, convert: Callable[["Node"], "Node"] = lambda operand: operand) -> None:
        """Makes the same call on other operands, or on ones that have changed."""
        args, kwargs = self.arguments_with(convert)
        self.become(self.call.function, *args, **kwargs)

    def replace_by(self, other: "Node", among: Container["Node"] | None = None) -> None:
        for user in list(self.users):
            if user is not other and (among is None or user in among):
                user.rebind(lambda x: other if x is self else x)

    def feeds_only(self, user: "Node") -> bool:
        """Whether its work can be done inside `user` instead."""
        return list(self.users) == [user] and self.epoch == user.epoch

    @property
    def is_dead(self) -> bool:
        return not self.users and self.effect is Effect.NONE

    def let_go(self, operands: list["Node"]) -> None:
        """Stops being their user, as does each that is then dead of its own operands."""
        pending = [(self, operand) for operand in operands]
        while pending:
            user, operand = pending.pop()
            del operand.users[user]
            if operand.is_dead:
                pending += [(operand, further) for further in operand.operands]
                operand.operands = []


class Dag:
    def __init__(self) -> None:
        self.inputs: list[Node] = []
        self.constants: list[Node] = []
        self.nodes: list[Node] = []
        self.output = Node(None)
        """Its arguments are the graph's results."""
        self.fallback_reason: str | None = None
        """Why the graph can run only call by call."""
        self.lacks_gradients = False
        """Whether it went through a custom Function whose `apply` could not be recorded."""
        self.origin = NOWHERE
        """That of the calls that are added: set by a frontend, or to that of the node visited."""
        self._epoch = 0

    @property
    def sources(self) -> list[Node]:
        return [*self.inputs, *self.constants]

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
        node.origin = self.origin
        node.become(function, *args, **kwargs)
        node.is_constant = bool(node.operands) and all(x.is_constant for x in node.operands)
        self._append(node)
        return node

    def set_outputs(self, values: Any) -> None:
        self.output.become(_as_given, *values)

    def walk(self) -> Iterator[Node]:
        """Visits the live calls in order, to rewrite them, and then drops the dead ones."""
        pending, self.nodes, self._epoch = self.nodes, [], 0
        for node in pending:
            if not node.is_dead:
                node.epoch, self.origin = self._epoch, node.origin
                yield node
            self._append(node)
        self.origin = NOWHERE
        self.drop_dead()

    def drop_dead(self) -> None:
        for node in reversed(self.nodes):
            if node.is_dead:
                node.let_go(node.operands)
                node.operands = []
        self.nodes = [node for node in self.nodes if not node.is_dead]

    def copy(self, outputs: Any, only_constant: bool = False, for_gradients: bool = False) -> "Dag":
        """What computes these values, and every call that has an effect. Each is bound afresh.

        With `for_gradients` a custom Function is called, and otherwise what its `forward` called.
        """
        dag, copies = Dag(), dict[Node, Node]()
        for node in (*self.sources, *self.nodes):
            if only_constant and not node.is_constant:
                continue
            if node.for_gradients and not for_gradients:
                if node.stands_for:
                    copies[node] = copies[node.stands_for]
                continue
            new = copies[node] = copy.copy(node)
            new.users, new.operands = {}, []
            if not node.is_source:
                new.rebind(copies.__getitem__)
                if node.in_function and for_gradients:
                    new.effect = Effect.NONE  # `apply` has that effect.
                dag._append(new)
        dag.set_outputs(substitute(outputs, copies.__getitem__))
        dag.drop_dead()
        dag.inputs = [copies[node] for node in self.inputs if node in copies]
        dag.constants = [copies[x] for x in self.constants if x in copies and copies[x].users]
        return dag

    def _append(self, node: Node) -> None:
        node.epoch = self._epoch
        self.nodes.append(node)
        self._epoch += node.effect is Effect.WRITES
