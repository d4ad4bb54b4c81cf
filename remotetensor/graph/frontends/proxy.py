"""Proxies, which users know as symbolic tensors, and the recorder of what is done to them."""

import operator
import types
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from remotetensor._torch.compiler import errors_without_values, grad_mode_calls
from remotetensor._torch.modes import disable_torch_function
from remotetensor._torch.tensors import make_wrapper
from remotetensor.backend import host, kind_of, native
from remotetensor.dispatch.call_info import CallInfo, Function, instances_in, tensors_in
from remotetensor.graph.frontends import sizes
from remotetensor.graph.frontends.fakes import Fake, Fakes, depends_on_values
from remotetensor.graph.frontends.grad_modes import Application, GradientObserver
from remotetensor.graph.frontends.record_call import Outcome, record
from remotetensor.graph.frontends.symbols import Symbols
from remotetensor.graph.frontends.value_guards import ValueGuards
from remotetensor.graph.ir.dag import Dag, GraphError, Node
from remotetensor.graph.ir.values import describe, substitute
from remotetensor.profiler.module_stack import Origin
from remotetensor.weights.base import WrappedWeight, is_foreign

_READS_VALUES = {
    *(Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.is_nonzero, Tensor.equal, Tensor.allclose),
    *(torch.is_nonzero, torch.equal, torch.allclose, Tensor.__array__, Tensor.__dlpack__),
    *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__complex__, Tensor.__index__),
    Tensor.__contains__,
}
_READS_MEMORY = (Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.storage_offset)
_READS_GRADIENTS = ("requires_grad", "grad_fn", "is_leaf")

# Given an array or a buffer, these may give a tensor on its memory, as `from_numpy` does.
_BORROWING = (torch.as_tensor, torch.asarray, torch.frombuffer)
_NEVER_BORROWED = (Tensor, list, tuple, int, float, complex)


class Proxy(Tensor):
    """Stands for a tensor of a graph. It has a shape and a dtype, but no values."""

    recorder: "Recorder"
    node: Node
    fake: Fake

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return instances_in((args, kwargs), Proxy)[0].recorder.call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise GraphError(
            f"{func} reached a symbolic tensor from code that a graph cannot record, such as "
            "TorchScript, torch.vmap or a C++ extension"
        )

    def to_torch(self) -> Tensor:
        return self.to(host().name) if self.device == host().torch_device else self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Proxy({self.node.info})"

    def __format__(self, format_spec: str) -> str:
        is_number = self.recorder.gradients.listener and not self.node.rank
        return format(self.item(), format_spec) if is_number else repr(self)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        return self.clone()


class Recorder:
    """Adds each call to a graph, and runs it on fake tensors to describe its result."""

    def __init__(self, examples: Sequence[Tensor] | None = None) -> None:
        """With `examples` of its inputs, their values can be read."""
        self.dag = Dag()
        self.constants: dict[int, Proxy] = {}
        """By the id of the tensor."""
        self.closed = False
        self.saw_a_mode = False
        """Whether calls ran in one that they do not record, such as autocast."""
        self.gradients = GradientObserver(self.dag)
        self._fakes = Fakes()
        # Inputs that are only declared are taken for the host's, until a device is chosen.
        self._device_of_constants = host().torch_device if examples is None else None
        self.symbols = Symbols(self.dag, self._fakes.environment)
        self.values = ValueGuards(self.dag, examples)

    def input(
        self,
        example: Tensor,
        name: str,
        device: torch.device,
        requires_grad: bool = False,
        layout: Any = None,
    ) -> Proxy:
        """`layout` is its sizes and strides, if those are symbolic."""
        fake = self._fake(example, device, requires_grad, layout)
        node = self.dag.add_input(describe(fake.tensor if layout else example), name)
        self.symbols.add_input(node)
        return self._proxy(node, fake)

    def proxy_for(self, tensor: Tensor) -> Proxy:
        """A real tensor becomes a constant, which is read again in every call."""
        self._record_application()
        if isinstance(tensor, Proxy):
            if tensor.recorder is not self:
                raise GraphError("these symbolic tensors belong to different graphs")
            return tensor
        if id(tensor) not in self.constants:
            if isinstance(tensor, WrappedWeight):
                tensor.catch_up()
            with disable_torch_function():
                fake = self._fake(tensor, self._device_of_constants or tensor.device)
            node = self.dag.add_constant(describe(tensor), tensor)
            self.constants[id(tensor)] = self._proxy(node, fake)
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
        if function in grad_mode_calls():
            return function(*args, **kwargs)
        if (borrowed := _borrowed(function, args, kwargs)) is not None:
            return borrowed
        if instances_in((args, kwargs), numpy.ndarray):  # The code may go on to change them.
            args, kwargs = substitute((args, kwargs), numpy.copy, numpy.ndarray)
        if isinstance(function, types.MethodWrapperType):  # A descriptor's `__get__` or `__set__`.
            attribute = function.__self__.__name__  # type: ignore[attr-defined]
            if len(args) > 1:
                raise GraphError(f"a graph cannot assign to a tensor's `{attribute}`")
            if not isinstance(args[0], Proxy):
                if (value := self._attribute_of_real(args[0], attribute)) is not NotImplemented:
                    return value
            elif attribute == "grad_fn" and args[0].node.stands_for and _is_tracked(args[0]):
                raise GraphError(
                    "a graph cannot give the `grad_fn` of a custom Function's result, which a "
                    "module's backward hook needs: trace without `freeze`"
                )
            self.gradients.was_read |= attribute in _READS_GRADIENTS
            function, args = getattr, (*args, attribute)
        given: dict[Node, Tensor] = {}

        def to_node(tensor: Tensor) -> Node:
            node = self.proxy_for(tensor).node
            given[node] = tensor
            return node

        if is_symbolic := bool(instances_in((args, kwargs), sizes.NUMBERS)):
            args, kwargs = sizes.accepted_by(function, (args, kwargs))
        nodes = substitute((args, kwargs), to_node, Tensor)
        nodes = substitute(nodes, self.symbols.node_for, sizes.NUMBERS) if is_symbolic else nodes
        if self.closed and function is not getattr:
            raise GraphError("this symbolic tensor was left over from a trace that has ended")
        if function in _READS_VALUES:
            return self.values.read(function, *nodes)
        call = CallInfo(function, nodes[0], nodes[1], Node)
        kind = kind_of(call.device_argument)
        if function in _READS_MEMORY or (kind and kind.is_mapped):
            raise GraphError(
                f"`{call.name}` needs a tensor's memory, and a symbolic one has none. In a graph "
                "use torch's factories, not remotetensor's, and choose the device when you compile"
            )
        if mode := native.active_mode():
            self.dag.fallback_reason, self.saw_a_mode = mode, True
        if kwargs.get("requires_grad"):
            self.dag.fallback_reason = f"{call.name} makes a tensor that requires a gradient"
        fakes = substitute((args, kwargs), lambda x: self.proxy_for(x).fake, Tensor)
        if is_symbolic or function in sizes.INDEXING:
            fakes = sizes.for_fakes(function, *fakes)
        on_fakes = CallInfo(function, fakes[0], fakes[1], Fake)
        try:
            outcome = self._fakes.run(on_fakes, not self.dag.fallback_reason)
        except errors_without_values() as error:
            raise GraphError(
                f"the shape that {call.name} gives cannot be worked out without values"
            ) from error
        except RuntimeError:
            if (uploaded := self._uploaded(CallInfo(function, args, kwargs))) is None:
                raise
            return self._call(function, *uploaded)

        if function is Tensor.register_hook:
            self.dag.add(None, function, *nodes[0], **nodes[1]).for_gradients = True
        result = outcome.result
        has_tensors = bool(tensors_in(result))
        if not has_tensors and not (given and result is None and function is not getattr):
            if depends_on_values(result):
                raise GraphError(
                    "this size depends on the values of a symbolic tensor, and is not known until "
                    "the graph runs"
                )
            return sizes.for_python(result)
        self.dag.origin = Origin.here(GradientObserver.observe.__code__)
        node = record(self.dag, function, nodes[0], nodes[1], outcome)
        self.dag.nodes[-1].gradients = self.gradients.override()
        self.dag.nodes[-1].in_function = self.gradients.application is not None
        if node in given and has_tensors:
            return given[node]
        if outcome.same_as is not None:
            return self._proxy(node, on_fakes.operands[outcome.same_as])
        return self._wrapped(node, result)

    def _uploaded(self, call: CallInfo[Tensor]) -> Any:
        """The arguments with their host tensors copied to the others' GPU, as in an eager call."""
        places = {id(x): self.proxy_for(x).fake.tensor.device for x in call.operands}
        on_host = {key for key, place in places.items() if place == host().torch_device}
        gpus = (x for x in places.values() if (kind := kind_of(x)) and kind.is_discrete)
        gpu = next(gpus, None)
        if gpu is None or not on_host or not on_host.isdisjoint(map(id, call.may_write)):
            return None

        def upload(x: Tensor) -> Any:
            return self._call(Tensor.to, (x, gpu), {}) if id(x) in on_host else x

        return substitute((call.args, call.kwargs), upload, Tensor)

    def _note_operands(self, begun: Application) -> None:
        """Now, because one that is also a result will be given another node."""
        given = substitute((begun.args, begun.kwargs), self.symbols.node_for, sizes.NUMBERS)
        given = substitute(given, self.proxy_for, Tensor)
        begun.is_tracked = any(map(_is_tracked, instances_in(given, Proxy)))
        begun.args, begun.kwargs = substitute(given, lambda proxy: proxy.node, Proxy)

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
            if not isinstance(result, Proxy):
                continue
            node = self.dag.add(None, operator.getitem, call, index) if is_tuple else call
            node.info, node.for_gradients, node.stands_for = result.node.info, True, result.node
            result.node = node
            if done.is_tracked and (fake := result.fake.tensor).is_floating_point():
                result.fake = self._fakes.like(fake, fake.device, True)

    def _wrapped(self, node: Node, result: Any) -> Any:
        if isinstance(result, Tensor):
            return self._proxy(node, Fake(result))
        if not isinstance(result, list | tuple):
            return sizes.for_python(result)
        items = []
        for index, item in enumerate(result):
            outcome = Outcome(item, node.info[index], True)  # type: ignore[index]
            picked = record(self.dag, operator.getitem, (node, index), {}, outcome)
            items.append(self._wrapped(picked, item))
        return getattr(type(result), "_make", type(result))(items)

    def _attribute_of_real(self, tensor: Tensor, name: str) -> Any:
        """NotImplemented if its fake has the same."""
        with disable_torch_function():
            return getattr(tensor, name) if name in _READS_GRADIENTS else NotImplemented

    def _fake(
        self, tensor: Tensor, device: torch.device, requires_grad: bool = False, layout: Any = None
    ) -> Fake:
        if is_foreign(tensor):
            self.dag.fallback_reason = f"an operand is a {type(tensor).__name__}"
        return self._fakes.like(tensor, device, requires_grad, layout)

    def _proxy(self, node: Node, fake: Fake) -> Proxy:
        shape, device = node.tensor.example_shape, host().torch_device
        proxy = make_wrapper(Proxy, shape, [0] * len(shape), 0, node.dtype, device)
        proxy.recorder, proxy.node, proxy.fake = self, node, fake
        return proxy


def _is_tracked(proxy: Proxy) -> bool:
    return proxy.fake.tensor.requires_grad


def _borrowed(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The real result, if it lies in its argument's memory. It then becomes a constant."""
    if function not in _BORROWING or not args or isinstance(args[0], _NEVER_BORROWED):
        return None
    first, second = function(*args, **kwargs), function(*args, **kwargs)
    return first if first.numel() and first.data_ptr() == second.data_ptr() else None
