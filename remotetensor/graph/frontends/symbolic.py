"""Symbolic tensors, and the recorder that notes what is done to them."""

import contextvars
import operator
from collections.abc import Sequence
from typing import Any

import torch

from remotetensor import _torch
from remotetensor._torch import disable_torch_function
from remotetensor.backend import (
    native,
)
from remotetensor.dispatch.call_info import Function, name_of
from remotetensor.graph.frontends import recording
from remotetensor.graph.frontends.fakes import Fakes
from remotetensor.graph.frontends.gradients import Application, GradientWatch
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.ir.info import TensorInfo, catch_up, describe, is_foreign
from remotetensor.graph.ir.values import substitute
from remotetensor.graph.runtime import interpreter

_VALUE_READERS = """
    item tolist numpy is_nonzero equal allclose __bool__ __int__
    __float__ __complex__ __index__ __array__ __dlpack__ __contains__
"""
_READS_VALUES = frozenset(_VALUE_READERS.split())

_READS_MEMORY = ("data_ptr", "untyped_storage", "storage", "storage_offset")

_READS_GRADIENTS = ("requires_grad", "grad_fn", "is_leaf")

# Given an array or a buffer, these may give a tensor on its memory, as `from_numpy` does.
_BORROWING = (torch.as_tensor, torch.asarray, torch.frombuffer)
_NEVER_BORROWED = (torch.Tensor, list, tuple, int, float, complex)

# Set while `deepcopy` is used to find the symbols in an object of any type, or to fill them in.
copying_symbols = contextvars.ContextVar[Any]("copying_symbols")


class GraphError(RuntimeError):
    """Something was done to a symbolic tensor that a graph cannot express."""


class Symbol(torch.Tensor):
    """Stands for a tensor of a graph. It has a shape and a dtype, but no values."""

    recorder: "Recorder"
    node: Node
    fake: torch.Tensor

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        found: list[Symbol] = []
        substitute((args, kwargs), found.append, Symbol)
        return found[0].recorder.call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise GraphError(
            f"{func} reached a symbolic tensor from code that a graph cannot record, such as "
            "TorchScript, torch.vmap or a C++ extension"
        )

    def to_torch(self) -> torch.Tensor:
        return self.to("cpu") if self.is_cpu else self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Symbol({self.node.info})"

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        return copying_symbols.get(torch.clone)(self)


class Recorder:
    """Adds each call to a graph, and runs it on fake tensors to describe its result."""

    def __init__(self, freeze: bool = False) -> None:
        self.dag = Dag()
        self.constants: dict[int, Symbol] = {}
        """By the id of the tensor."""
        self.closed = False
        self.gradients = GradientWatch()
        self._freeze = freeze
        self._fakes = Fakes()

    def input(
        self, example: torch.Tensor, name: str, device: torch.device, requires_grad: bool = False
    ) -> Symbol:
        fake = self._fake(example, device, requires_grad)
        return self._symbol(self.dag.add_input(describe(example), name), fake)

    def symbol_for(self, tensor: torch.Tensor) -> Symbol:
        """A real tensor becomes a constant, which is read again in every call."""
        self._record_application()
        if isinstance(tensor, Symbol):
            if tensor.recorder is not self:
                raise GraphError("these symbolic tensors belong to different graphs")
            return tensor
        if id(tensor) not in self.constants:
            catch_up(tensor)
            with disable_torch_function():
                fake = self._fake(tensor, tensor.device)
            node = self.dag.add_constant(describe(tensor), tensor)
            self.constants[id(tensor)] = self._symbol(node, fake)
        return self.constants[id(tensor)]

    def call(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.gradients.pause()
        try:
            self._record_application()
            if begun := self.gradients.new_application():
                self._note_operands(begun)
            return self._call(function, args, kwargs)
        finally:
            self.gradients.resume()

    def _call(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if function in _torch.GRAD_MODE_CALLS:
            return function(*args, **kwargs)
        if (borrowed := _borrowed(function, args, kwargs)) is not None:
            return borrowed
        if name == "__get__":
            attribute = function.__self__.__name__  # type: ignore[attr-defined]
            if attribute in _READS_GRADIENTS and not isinstance(args[0], Symbol):
                with disable_torch_function():
                    return function(*args)
            if attribute == "grad_fn" and args[0].node.stands_for and args[0].fake.requires_grad:
                raise GraphError(
                    "a graph cannot give the `grad_fn` of a custom Function's result, which a "
                    "module's backward hook needs: trace without `freeze`"
                )
            self.gradients.was_read |= attribute in _READS_GRADIENTS
            function, args = getattr, (*args, attribute)
        given: dict[Node, torch.Tensor] = {}

        def to_node(tensor: torch.Tensor) -> Node:
            node = self.symbol_for(tensor).node
            given[node] = tensor
            return node

        nodes = substitute((args, kwargs), to_node, torch.Tensor)
        if self.closed and function is not getattr:
            raise GraphError("this symbolic tensor was left over from a trace that has ended")
        if name in _READS_VALUES:
            return self._read(function, *nodes)
        if name in _READS_MEMORY or _names_npu(*nodes):
            raise GraphError(
                f"`{name}` needs a tensor's memory, and a symbolic one has none. In a graph use "
                "torch's factories, not remotetensor's, and choose the device when you compile"
            )
        if name == "__set__":
            raise GraphError(f"a graph cannot assign to a tensor's `{function.__self__.__name__}`")  # type: ignore[attr-defined]
        if mode := native.active_mode():
            self.dag.unsupported, self.dag.can_be_interpreted = mode, False
        if kwargs.get("requires_grad"):
            self.dag.unsupported = f"{name} makes a tensor that requires a gradient"
        fakes = substitute((args, kwargs), lambda x: self.symbol_for(x).fake, torch.Tensor)
        try:
            result = self._fakes.run(function, fakes[0], fakes[1], not self.dag.unsupported)
        except _torch.errors_without_values() as error:
            raise GraphError(
                f"the shape that {name_of(function)} gives cannot be worked out without values"
            ) from error

        if function is torch.Tensor.register_hook:
            self.dag.add(None, function, *nodes[0], **nodes[1]).for_gradients = True
        has_tensors = any(isinstance(x, torch.Tensor) for x in _torch.tree_leaves(result))
        if not has_tensors and not (given and result is None and function is not getattr):
            return _checked_metadata(result)
        first_new = len(self.dag.nodes)
        node = recording.record(self.dag, function, nodes[0], nodes[1], result, fakes)
        for new in self.dag.nodes[first_new:]:
            new.gradients = self.gradients.override()
            new.in_function = self.gradients.application is not None
        return given[node] if node in given and has_tensors else self._wrapped(node, result)

    def _note_operands(self, begun: Application) -> None:
        """Now, because one that is also a result will be given another node."""

        def to_node(tensor: torch.Tensor) -> Node:
            symbol = self.symbol_for(tensor)
            begun.is_tracked |= symbol.fake.requires_grad
            return symbol.node

        begun.args, begun.kwargs = substitute((begun.args, begun.kwargs), to_node, torch.Tensor)

    def _record_application(self) -> None:
        """Once a custom Function has returned, its results stand for those of its `apply`."""
        done = self.gradients.application
        if done is None or done.frame is not None:
            return
        self.gradients.application = None
        call = self.dag.add(None, done.function, *done.args, **done.kwargs)
        call.for_gradients, call.gradients = True, done.gradients
        is_tuple = isinstance(done.result, tuple)
        for index, result in enumerate(done.result if is_tuple else [done.result]):
            if not isinstance(result, Symbol):
                continue
            node = self.dag.add(None, operator.getitem, call, index) if is_tuple else call
            node.info, node.for_gradients, node.stands_for = result.node.info, True, result.node
            result.node = node
            if done.is_tracked and result.fake.is_floating_point():
                result.fake = self._fakes.like(result.fake, result.fake.device, True)

    def _wrapped(self, node: Node, result: Any) -> Any:
        if isinstance(result, torch.Tensor):
            return self._symbol(node, result)
        if not isinstance(result, list | tuple):
            return result
        items = [
            self._wrapped(recording.record_item(self.dag, node, index, item), item)
            for index, item in enumerate(result)
        ]
        return getattr(type(result), "_make", type(result))(items)

    def _read(self, function: Function, args: Any, kwargs: Any) -> Any:
        """Values can be read only if they are the same in every call."""
        part = self.dag.copy((args, kwargs))
        varies = any(node.users for node in part.inputs) or (part.constants and not self._freeze)
        if varies or any(node.effect is not Effect.NONE for node in part.nodes):
            raise GraphError(
                f"`{function.__name__}` needs the values of a symbolic tensor, which are not known "
                "until the graph runs, so a graph cannot branch on them or turn them into Python "
                "numbers. Use torch.where, or torch.compile, which splits the graph there"
            )
        args, kwargs = interpreter.interpret(part, [None] * len(part.inputs))
        return function(*args, **kwargs)

    def _fake(
        self, tensor: torch.Tensor, device: torch.device, requires_grad: bool = False
    ) -> torch.Tensor:
        if is_foreign(tensor):
            self.dag.unsupported = f"an operand is a {type(tensor).__name__}"
        return self._fakes.like(tensor, device, requires_grad)

    def _symbol(self, node: Node, fake: torch.Tensor) -> Symbol:
        assert isinstance(node.info, TensorInfo)
        shape, host = node.info.example_shape, torch.device("cpu")
        symbol = _torch.make_wrapper(Symbol, shape, [0] * len(shape), 0, fake.dtype, host)
        symbol.recorder, symbol.node, symbol.fake = self, node, fake
        return symbol


def _borrowed(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The real result, if it lies in its argument's memory. It then becomes a constant."""
    if function not in _BORROWING or not args or isinstance(args[0], _NEVER_BORROWED):
        return None
    first, second = function(*args, **kwargs), function(*args, **kwargs)
    return first if first.numel() and first.data_ptr() == second.data_ptr() else None


def _names_npu(args: Any, kwargs: dict[str, Any]) -> bool:
    given = (*args[1:2], kwargs.get("device"))
    return any(isinstance(value, str) and value.startswith("npu") for value in given)


def _checked_metadata(result: Any) -> Any:
    def refuse(_: Any) -> None:
        raise GraphError(
            "this size depends on the values of a symbolic tensor, and is not known until the "
            "graph runs"
        )

    substitute(result, refuse, (torch.SymInt, torch.SymFloat, torch.SymBool))
    return result
